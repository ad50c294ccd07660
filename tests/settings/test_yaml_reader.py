"""Malformed or oversized YAML is rejected with its line number."""

import subprocess

import pytest

from latentmc.settings.errors import InputError
from latentmc.settings.yaml_reader import read_yaml
from support import Workflow, run_cli


def test_duplicate_yaml_key_is_rejected(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1\nbuild: []\nseed: 2\n")
    with pytest.raises(InputError, match="line 3: the key 'seed' is repeated"):
        read_yaml(tmp_path / "mine.yaml")


EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{k + 1}: &a{k + 1} [{', '.join([f'*a{k}'] * 9)}]\n" for k in range(10)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nstudies:\n  a: 1\n   b: 2\n", "line 4: is not valid YAML"),
        ("seed: 1\nbuild: [a, b\nresults: c\n", "from line 2"),
        ("seed: 1\nbuild: " + "[" * 5000 + "]" * 5000, "line 2: is n"),
        ("seed: 1\nbuild: " + "[" * 50 + "]" * 50, "line 2: is nested over 40 levels deep"),
        (EXPONENTIAL_ALIASES, "line 7: its aliases expand to over 1,000,000 values"),
        ("build: &all [*all]", "line 1: its aliases expand"),
    ],
    ids=["indented", "unclosed", "very deep", "deep", "aliases", "circular"],
)
def test_invalid_yaml_is_reported_with_line_number(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    for command in ("run", "clean"):
        exit_code, output = run_cli(command, "--configfile", tmp_path / "mine.yaml")
        assert (exit_code, message in output) == (2, True), output


@pytest.mark.slow
def test_snakemake_rejects_exponential_alias_expansion(tmp_path):
    command = Workflow(tmp_path).build_command({})
    (tmp_path / "mine.yaml").write_text(EXPONENTIAL_ALIASES + "build: *a10")
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert "line 7: its aliases expand" in process.stderr
