"""`latentmc-scheduler`: job submission and status queries for the cluster-generic profiles.

Snakemake runs it for every job at every poll, so it imports only the standard library.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

TIMEOUT_SECONDS = 60  # LSF's commands block while their server is down

JOB_ID_PATTERNS = {
    "pbs": r"^(\d+(?:\.\S+)?)\s*$",
    "sge": r"^(?:Your job )?(\d+)(?: \(.*\) has been submitted)?\s*$",
    "lsf": r"Job <(\d+)> is submitted",
}


class SchedulerQueryError(Exception):
    """A scheduler command timed out, or its output does not determine the job's state."""


def submit_job(scheduler: str, command: list[str], script: Path) -> str:
    """Submit `script` with the submit `command` of `scheduler`, and return the job's id."""
    _quote_interpreter_path_in_place(script)
    if scheduler == "lsf":  # bsub would parse a path argument as a command, and split it on spaces
        process = subprocess.run(command, input=script.read_bytes(), stdout=subprocess.PIPE)
    else:
        process = subprocess.run([*command, script], stdout=subprocess.PIPE)
    output = process.stdout.decode(errors="replace")
    if process.returncode != 0:
        sys.exit(f"latentmc: {command[0]} failed with exit code {process.returncode}.\n{output}")
    job_ids = re.findall(JOB_ID_PATTERNS[scheduler], output, re.MULTILINE)
    if not job_ids:
        sys.exit(f"latentmc: {command[0]} printed no job id, but may have queued a job.\n{output}")
    return job_ids[-1]


def _quote_interpreter_path_in_place(script: Path) -> None:
    """Quote the Python path in `script`. Snakemake leaves it unquoted, which fails on a space."""
    text = script.read_text()
    python = _extract_first_group(r"&& (/[^&\n]*) -m snakemake ", text)
    if python:
        script.write_text(text.replace(f"&& {python} ", f"&& {shlex.quote(python)} "))


def get_job_status(scheduler: str, job_id: str) -> str:
    """Return "running", "failed" or "success" for `job_id`.

    A job that is unknown to `scheduler` counts as a success. Snakemake then checks its outputs,
    which are written atomically, and retries the job if they are missing.
    """
    queries = {"pbs": _get_pbs_job_status, "sge": _get_sge_job_status, "lsf": _get_lsf_job_status}
    try:
        return queries[scheduler](job_id)
    except SchedulerQueryError as reason:
        print(f"latentmc: assuming job {job_id} is running, because {reason}", file=sys.stderr)
        return "running"


def _get_pbs_job_status(job_id: str) -> str:
    process = _run_scheduler_command("qstat", "-f", job_id)
    if "Job has finished" in process.stdout:  # PBS Pro only; in Torque, -x means XML
        history = _run_scheduler_command("qstat", "-x", "-f", job_id)
        return (
            _parse_pbs_success_or_failed(history.stdout) if history.returncode == 0 else "success"
        )
    if "Unknown Job Id" in process.stdout:
        return "success"
    record = process.stdout.replace("\n\t", "")  # qstat wraps long lines
    state = _extract_first_group(r"^\s*job_state = (\w)", record)
    if state is None:
        raise _build_query_error(process)
    if state in ("C", "F"):
        return _parse_pbs_success_or_failed(record)
    # Any other hold was set by a user or an operator, and may be released.
    reason = _extract_first_group(r"^\s*comment = (.*too many failed attempts.*)", record)
    return _delete_job_and_report_failed(job_id, reason) if state == "H" and reason else "running"


def _parse_pbs_success_or_failed(record: str) -> str:
    """Return "success" if `record` has exit status 0. A job deleted before it ran has none."""
    return (
        "success"
        if _extract_first_group(r"^\s*[Ee]xit_status = (\S+)", record) == "0"
        else "failed"
    )


def _get_sge_job_status(job_id: str) -> str:
    process = _run_scheduler_command("qstat", "-j", job_id)
    if "Following jobs do not exist" in process.stdout:
        return "success"
    if process.returncode != 0:
        raise _build_query_error(process)
    reason = _extract_first_group(r"^error reason\s+\d+:\s*(.*)", process.stdout)
    return "running" if reason is None else _delete_job_and_report_failed(job_id, reason)


def _get_lsf_job_status(job_id: str) -> str:
    process = _run_scheduler_command("bjobs", "-noheader", "-o", "stat", job_id)
    if f"Job <{job_id}> is not found" in process.stdout:
        return "success"
    state = _extract_first_group(r"^(DONE|EXIT|PEND|PROV|RUN|WAIT|[PSU]SUSP)\s*$", process.stdout)
    if state is None:  # includes UNKWN and ZOMBI: the unreachable host may still run the job
        raise _build_query_error(process)
    return {"DONE": "success", "EXIT": "failed"}.get(state, "running")


def _delete_job_and_report_failed(job_id: str, reason: str) -> str:
    """Delete a job that cannot start, and return "failed".

    The job must leave the queue first, or it could run concurrently with its retry.
    """
    print(f"latentmc: deleting job {job_id}, which cannot start: {reason}", file=sys.stderr)
    process = _run_scheduler_command("qdel", job_id)
    if process.returncode != 0:
        raise _build_query_error(process)
    return "failed"


def _run_scheduler_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Run `command` with a timeout, and with stderr merged into the result's `stdout`."""
    try:
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SchedulerQueryError(f"{command[0]} timed out after {TIMEOUT_SECONDS} s") from None


def _build_query_error(process: subprocess.CompletedProcess[str]) -> SchedulerQueryError:
    output = " ".join(process.stdout.split())
    return SchedulerQueryError(
        f"{process.args[0]} exited with code {process.returncode} and output {output!r}"
    )


def _extract_first_group(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else None


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="latentmc-scheduler", description="Submit a job to a scheduler, or query its status."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    submit_parser = actions.add_parser(
        "submit", help="run a submit command, and print the job's id"
    )
    submit_parser.add_argument("scheduler", choices=JOB_ID_PATTERNS)
    submit_parser.add_argument(
        "argv", nargs=argparse.REMAINDER, help="the command, then the script"
    )
    status_parser = actions.add_parser("status", help="print running, failed or success")
    status_parser.add_argument("scheduler", choices=JOB_ID_PATTERNS)
    status_parser.add_argument("job", metavar="ID")
    arguments = parser.parse_args()
    if arguments.action == "submit" and len(arguments.argv) < 2:
        submit_parser.error("expected the submit command, followed by the job script")
    try:
        if arguments.action == "submit":
            print(submit_job(arguments.scheduler, arguments.argv[:-1], Path(arguments.argv[-1])))
        else:
            print(get_job_status(arguments.scheduler, arguments.job))
    except (FileNotFoundError, PermissionError) as error:  # a retry cannot fix these
        sys.exit(f"latentmc: cannot use {error.filename}: {error.strerror}")
