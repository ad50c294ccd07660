"""The cluster profiles' submit and status commands, run against mock schedulers."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from latentmc.pipeline import schedulers
from support import ROOT, Workflow, make_gaussian_study

SCRIPTS_DIRECTORY = sysconfig.get_path("scripts")
PROFILES = {
    scheduler: ROOT / "profiles" / "cluster-generic" / name
    for scheduler, name in {"pbs": "config.yaml", "sge": "sge.yaml", "lsf": "lsf.yaml"}.items()
}
SUBMIT_PROGRAMS = {"pbs": "qsub", "sge": "qsub", "lsf": "bsub"}
STATUS_PROGRAMS = {"pbs": "qstat", "sge": "qstat", "lsf": "bjobs"}
JOB_IDS = {"pbs": "4711.head-1.example", "sge": "4711", "lsf": "4711"}


def make_response(stdout="", stderr="", exit_code=0):
    """Return a shell command that prints `stdout` and `stderr` and exits with `exit_code`."""
    return f"printf %s {shlex.quote(stdout)}; printf %s {shlex.quote(stderr)} >&2; exit {exit_code}"


def make_pbs_response(state, **extra_fields):
    fields = {"Job_Name": "snakejob.estimate.3.sh", "job_state": state} | extra_fields
    lines = (f"    {name} = {value}\n" for name, value in fields.items())
    return make_response(f"Job Id: {JOB_IDS['pbs']}\n{''.join(lines)}\n")


# Sources of the messages and exit codes: OpenPBS's qstat.c and the Torque manual for PBS,
# version 8.1.9 for Grid Engine, and the manual and user logs for LSF.
BANNER = "Maintenance on 12 May from 08:00\n2048\nWarning: project 77 has used 95% of its hours\n"
SUBMIT_OUTPUTS = {
    "pbs": f"{JOB_IDS['pbs']}\n",
    "sge": "4711\n",
    "lsf": "Job <4711> is submitted to default queue <normal>.\n",
}
SGE_RECORD = "=" * 62 + "\njob_number:                 4711\n"
QUEUED = {
    "pbs": make_pbs_response("Q"),
    "sge": make_response(SGE_RECORD),
    "lsf": make_response("PEND\n"),
}
UNAVAILABLE = {
    "pbs": make_response(
        stderr="qstat: cannot connect to server head-1.example (errno=111)\n", exit_code=255
    ),
    "sge": make_response(
        stderr="error: commlib error: got select error (Connection refused)\n"
        'unable to send message to qmaster using port 6444 on host "head": got send error\n',
        exit_code=1,
    ),
    "lsf": make_response(stderr="LSF is down. Please wait ...\n", exit_code=255),
}
UNKNOWN_JOB = {
    "pbs": make_response(stderr=f"qstat: Unknown Job Id {JOB_IDS['pbs']}\n", exit_code=153),
    "sge": make_response(stderr="Following jobs do not exist: \n4711\n", exit_code=1),
    "lsf": make_response(stderr="Job <4711> is not found\n", exit_code=255),
}
IN_HISTORY = make_response(
    stderr=f"qstat: {JOB_IDS['pbs']} Job has finished, "
    "use -x or -H to obtain historical job information\n",
    exit_code=35,
)
STUCK = {
    "pbs": make_pbs_response(
        "H", Hold_Types="s", comment="job held, too many failed attempts to run"
    ),
    "sge": make_response(
        SGE_RECORD + "error reason          1:      01/04/2027 15:21:04 [0:727]: error: "
        'can\'t open output file "/gone/log": No such file or directory\n'
        "scheduling info:            Job is in error state\n"
    ),
}


class MockCluster:
    """Runs a profile's commands against mock executables, as Snakemake's executor plugin does."""

    def __init__(self, scheduler, directory):
        self.scheduler, self.directory = scheduler, directory / "mock cluster"
        self.directory.mkdir()
        self.profile = yaml.safe_load(PROFILES[scheduler].read_text())
        self.script = self.directory / "job.sh"
        self.script.write_text("#!/bin/sh\necho a job\n")

    def create_mock(self, program, *responses):
        """Create an executable `program` that runs `responses` in order, then repeats the last."""
        file = self.directory / program
        cases = [f"{index}) {response};;" for index, response in enumerate(responses[:-1])]
        lines = [
            "#!/bin/sh",
            'count=0; while read -r _; do count=$((count + 1)); done <"$0.calls"',
            '{ printf "%s\\t" "$@"; echo; } >>"$0.calls"',
            "case $count in",
            *cases,
            f"*) {responses[-1]};;",
            "esac\n",
        ]
        file.write_text("\n".join(lines))
        file.chmod(0o755)
        file.with_suffix(".calls").write_text("")

    def read_calls(self, program):
        lines = (self.directory / f"{program}.calls").read_text().splitlines()
        return [line.split("\t")[:-1] for line in lines]

    def run_shell(self, command):
        environment = os.environ | {"PATH": f"{self.directory}:{SCRIPTS_DIRECTORY}"}  # mocks only
        return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)

    def submit(self):
        resources = SimpleNamespace(mem_mb=1500, runtime=90)
        command = self.profile["cluster-generic-submit-cmd"].format(threads=1, resources=resources)
        return self.run_shell(f'{command} "{self.script}"')

    def query_status(self):
        command = self.profile["cluster-generic-status-cmd"]
        return self.run_shell(f"{command} '{JOB_IDS[self.scheduler]}'")


@pytest.fixture(params=PROFILES)
def cluster(request, tmp_path):
    return MockCluster(request.param, tmp_path)


@pytest.mark.parametrize("prefix", ["", BANNER], ids=["no banner", "banner"])
def test_submit_prints_only_job_id(cluster, prefix):
    response = make_response(prefix + SUBMIT_OUTPUTS[cluster.scheduler], prefix)
    cluster.create_mock(SUBMIT_PROGRAMS[cluster.scheduler], response)
    process = cluster.submit()
    assert (process.returncode, process.stdout) == (0, JOB_IDS[cluster.scheduler] + "\n")


def test_submit_parses_verbose_grid_engine_output(tmp_path):
    cluster = MockCluster("sge", tmp_path)
    response = make_response(BANNER + 'Your job 4711 ("job.3.sh") has been submitted\n')
    cluster.create_mock("qsub", response)
    assert cluster.submit().stdout == "4711\n"


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (make_response("2048\n", exit_code=1), "exit code 1"),
        (make_response("Closed until 12 May\n"), "no job id"),
    ],
    ids=["rejected", "no id"],
)
def test_submit_fails_when_scheduler_returns_no_job_id(cluster, response, reason):
    cluster.create_mock(SUBMIT_PROGRAMS[cluster.scheduler], response)
    process = cluster.submit()
    assert (process.returncode, process.stdout) == (1, "")
    assert reason in process.stderr


def test_lsf_submit_reserves_memory_limit_and_pipes_script_to_stdin(tmp_path):
    cluster = MockCluster("lsf", tmp_path)
    echo_first_line = 'read -r line; echo "$line" >&2; '
    cluster.create_mock("bsub", echo_first_line + make_response(SUBMIT_OUTPUTS["lsf"]))
    assert cluster.submit().stderr == "#!/bin/sh\n"
    [call_args] = cluster.read_calls("bsub")
    options = dict(zip(call_args[::2], call_args[1::2], strict=True))
    assert (options["-M"], options["-R"]) == ("1500MB", "rusage[mem=1500MB]")


STATUS_CASES = {
    "pbs queued": ([QUEUED["pbs"]], "running"),
    "pbs exiting": ([make_pbs_response("E", Exit_status=0)], "running"),
    "pbs held by its user": ([make_pbs_response("H", Hold_Types="u")], "running"),
    "pbs held by an administrator": ([make_pbs_response("H", Hold_Types="s")], "running"),
    "pbs requeued": ([make_pbs_response("Q", Exit_status=-3)], "running"),
    "pbs unknown job": ([UNKNOWN_JOB["pbs"]], "success"),
    "pbs finished": ([IN_HISTORY, make_pbs_response("F", Exit_status=0)], "success"),
    "pbs finished with error": ([IN_HISTORY, make_pbs_response("F", Exit_status=1)], "failed"),
    "pbs deleted in the queue": ([IN_HISTORY, make_pbs_response("F")], "failed"),
    "pbs finished then unavailable": ([IN_HISTORY, UNAVAILABLE["pbs"]], "success"),
    "pbs Torque completed": ([make_pbs_response("C", exit_status=0)], "success"),
    "pbs Torque failed to start": ([make_pbs_response("C", exit_status=-1)], "failed"),
    "pbs Torque unknown job": (
        [make_response(stderr=f"qstat: Unknown Job Id Error {JOB_IDS['pbs']}\n", exit_code=153)],
        "success",
    ),
    "sge queued": ([QUEUED["sge"]], "running"),
    "sge unknown job": ([UNKNOWN_JOB["sge"]], "success"),
    "lsf queued": ([QUEUED["lsf"]], "running"),
    "lsf suspended": ([make_response("SSUSP\n")], "running"),
    "lsf host unreachable": ([make_response("UNKWN\n")], "running"),
    "lsf empty output": ([make_response()], "running"),
    "lsf done": ([make_response("DONE\n")], "success"),
    "lsf exited": ([make_response("EXIT\n")], "failed"),
    "lsf exited after a warning": ([make_response(BANNER + "EXIT\n")], "failed"),
    "lsf unknown job": ([UNKNOWN_JOB["lsf"]], "success"),
}


@pytest.mark.parametrize("case", STATUS_CASES)
def test_status_maps_scheduler_response_to_job_state(case, tmp_path):
    responses, expected = STATUS_CASES[case]
    cluster = MockCluster(case[:3], tmp_path)
    cluster.create_mock(STATUS_PROGRAMS[cluster.scheduler], *responses)
    process = cluster.query_status()
    assert (process.returncode, process.stdout) == (0, expected + "\n")
    options = {
        "pbs": [["-f"], ["-x", "-f"]],
        "sge": [["-j"]],
        "lsf": [["-noheader", "-o", "stat"]],
    }[cluster.scheduler]
    expected_calls = [[*flags, JOB_IDS[cluster.scheduler]] for flags in options[: len(responses)]]
    assert cluster.read_calls(STATUS_PROGRAMS[cluster.scheduler]) == expected_calls


def test_status_reports_running_and_logs_error_when_query_fails(cluster):
    cluster.create_mock(STATUS_PROGRAMS[cluster.scheduler], UNAVAILABLE[cluster.scheduler])
    process = cluster.query_status()
    assert (process.returncode, process.stdout) == (0, "running\n")
    assert re.search("cannot connect|Connection refused|LSF is down", process.stderr)


def test_status_reports_running_when_query_times_out(tmp_path, monkeypatch, capsys):
    cluster = MockCluster("lsf", tmp_path)
    cluster.create_mock("bjobs", "exec sleep 5")
    monkeypatch.setenv("PATH", str(cluster.directory), prepend=os.pathsep)
    monkeypatch.setattr(schedulers, "TIMEOUT_SECONDS", 0.2)
    assert schedulers.get_job_status("lsf", "4711") == "running"
    assert "timed out after" in capsys.readouterr().err


@pytest.mark.parametrize("scheduler", STUCK)
def test_stuck_job_is_reported_failed_only_after_deletion(scheduler, tmp_path):
    cluster = MockCluster(scheduler, tmp_path)
    cluster.create_mock("qstat", STUCK[scheduler])
    deleted_response = make_response("someone has deleted job 4711\n")
    cluster.create_mock("qdel", UNAVAILABLE[scheduler], deleted_response)
    assert cluster.query_status().stdout == "running\n"
    process = cluster.query_status()
    assert process.stdout == "failed\n"
    assert re.search("too many failed attempts|can't open output file", process.stderr)
    assert cluster.read_calls("qdel") == [[JOB_IDS[scheduler]]] * 2


def test_missing_scheduler_executable_is_reported_as_error(cluster):
    for process, programs in (
        (cluster.submit(), SUBMIT_PROGRAMS),
        (cluster.query_status(), STATUS_PROGRAMS),
    ):
        assert (process.returncode, process.stdout) == (1, "")
        assert process.stderr.startswith(f"latentmc: cannot use {programs[cluster.scheduler]}")


@pytest.mark.slow
def test_job_survives_scheduler_outage_without_resubmission(cluster, tmp_path):
    """Run Snakemake with a copied profile, an unactivated environment and spaces in paths."""
    scheduler, script = cluster.scheduler, shlex.quote(str(cluster.script))
    save_script = (
        f"cat >{script}" if scheduler == "lsf" else f'for last; do :; done; cp "$last" {script}'
    )
    submit_response = make_response(BANNER + SUBMIT_OUTPUTS[scheduler])
    cluster.create_mock(SUBMIT_PROGRAMS[scheduler], f"{save_script}; {submit_response}")
    run_script = f"sh {script} >{script}.log 2>&1; {UNKNOWN_JOB[scheduler]}"
    cluster.create_mock(
        STATUS_PROGRAMS[scheduler],
        UNAVAILABLE[scheduler],
        UNAVAILABLE[scheduler],
        QUEUED[scheduler],
        run_script,
    )
    cluster.create_mock(cluster.profile["cluster-generic-cancel-cmd"], make_response())
    profile = cluster.directory / "config.yaml"
    profile.write_text(PROFILES[scheduler].read_text())
    (tmp_path / "my env").symlink_to(sys.prefix)
    python = tmp_path / "my env" / Path(sys.executable).relative_to(sys.prefix)

    workflow = Workflow(tmp_path / "my work")
    config = {"studies": {"mine": make_gaussian_study({"s": [10]})}, "build": ["mine"]}
    options = ["--profile", str(cluster.directory), "--until", "estimate"]
    options += ["--seconds-between-status-checks", "1", "--latency-wait", "1"]
    _, *arguments = workflow.build_command(config, *options)
    process = subprocess.run(
        [python, *arguments], cwd=workflow.directory, text=True, capture_output=True, timeout=300,
        env=workflow.environment | {"PATH": f"{cluster.directory}:{os.defpath}"},
    )  # fmt: skip

    assert process.returncode == 0, process.stderr
    assert len(cluster.read_calls(SUBMIT_PROGRAMS[scheduler])) == 1
    status_calls = cluster.read_calls(STATUS_PROGRAMS[scheduler])
    assert [call_args[-1] for call_args in status_calls] == [JOB_IDS[scheduler]] * 4
    assert len(list(workflow.directory.glob("results/mine/jobs/*.parquet"))) == 1


def test_slurm_min_job_age_threshold_exceeds_max_poll_interval():
    profile = yaml.safe_load((ROOT / "profiles" / "slurm" / "config.yaml").read_text())
    required_min_job_age = 3 * profile.get("slurm-init-seconds-before-status-checks", 40)
    max_poll_interval, default_min_job_age = 180, 300
    assert max_poll_interval < required_min_job_age <= default_min_job_age
