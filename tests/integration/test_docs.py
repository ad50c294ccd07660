"""The examples, links and names in the README and the docs."""

import annotationlib
import inspect
import re
import shlex
import shutil
from pkgutil import resolve_name

import pytest
import yaml

from latentmc.estimators import ALGORITHMS, em
from latentmc.likelihood import INTEGRATORS
from latentmc.models import MODELS
from latentmc.models.families import FAMILIES
from latentmc.pipeline.config import build_config
from latentmc.pipeline.targets import WorkflowTargets
from latentmc.sampling import POINT_SETS, SAMPLERS
from support import ROOT, SHIPPED_SETTINGS, run_cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("[cr]*/README.md")]
# A fenced code block, and the text block that directly follows it with its output, if any.
CODE_BLOCK = re.compile(
    r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
# Relative or absolute. It is ten times what `latentmc verify` allows on another CPU.
OUTPUT_TOLERANCE = 1e-3


def find_code_blocks(language):
    """Return (page, code, documented output) for each block. The output is "" if there is none."""
    return [
        (page, code, output)
        for page in PAGES
        for block_language, code, output in CODE_BLOCK.findall(page.read_text())
        if block_language == language
    ]


def parse_numbers(text):
    return [float(number) for number in NUMBER.findall(text)]


def find_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_reference_members():
    """Return {class: {member: (is_required, arguments)}} from the tables of reference.md.

    A member without a class prefix belongs to the first class that its section imports.
    `arguments` is the text in parentheses, or "" if there is none.
    """
    members = {}
    for section in (ROOT / "docs" / "reference.md").read_text().split("\n### ")[1:]:
        module, imported = re.search(r"`from (\S+) import (.+)`", section).groups()
        classes = {name: resolve_name(f"{module}:{name}") for name in imported.split(", ")}
        for kind, rows in re.findall(
            r"^\| (Required|Optional).*\n((?:\|.*\n)+)", section, re.MULTILINE
        ):
            cells = " ".join(row.split("|")[1] for row in rows.splitlines())
            for prefix, name, arguments in re.findall(r"`(?:(\w+)\.)?(\w+)(\(.*?\))?`", cells):
                base_class = classes[prefix or next(iter(classes))]
                members.setdefault(base_class, {})[name] = kind == "Required", arguments
    return members


def read_all_pages():
    return "".join(page.read_text() for page in PAGES)


@pytest.fixture(autouse=True)
def change_to_repository_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize(
    ("code", "documented_output"),
    [pytest.param(code, output, id=page.stem) for page, code, output in find_code_blocks("python")],
)
def test_python_examples_match_source_file_or_documented_output(code, documented_output, capsys):
    if code.startswith('"""'):  # a module docstring marks a copy of a file in examples/
        assert code in [file.read_text() for file in ROOT.glob("examples/*.py")]
        return
    expected = parse_numbers(documented_output)
    assert expected, "a text block with the numeric output must follow the example"
    exec(code, {})
    actual = parse_numbers(capsys.readouterr().out)
    assert actual == pytest.approx(expected, rel=OUTPUT_TOLERANCE, abs=OUTPUT_TOLERANCE)


@pytest.mark.parametrize(
    "code",
    [
        *(pytest.param(code, id=page.stem) for page, code, _ in find_code_blocks("yaml")),
        pytest.param((ROOT / "config" / "full.yaml").read_text(), id="full"),
    ],
)
def test_config_examples_produce_jobs(code, monkeypatch):
    if "trial.csv" in code or "mine.py" in code:
        monkeypatch.chdir("examples")
        monkeypatch.setattr(shutil, "which", lambda program: program)  # R may not be installed
    config = build_config(SHIPPED_SETTINGS, yaml.safe_load(code))
    pipeline = WorkflowTargets(config, {})
    assert all(pipeline.get_jobs_by_name(name) for name in config.build if name in config.studies)


def test_commands_succeed_and_match_documented_output():
    compared_count = 0
    for _, code, documented_output in find_code_blocks("sh"):
        for command in re.findall(r"^latentmc (?:fit|check).*", code, re.MULTILINE):
            exit_code, output = run_cli(*shlex.split(command)[1:])
            assert exit_code == 0, f"{command}\n{output}"
            if documented_output:
                expected, actual = (
                    [float(row.split()[1]) for row in text.splitlines()[3:7]]  # the estimates
                    for text in (documented_output, output)
                )
                assert actual == pytest.approx(expected, abs=OUTPUT_TOLERANCE)
                compared_count += 1
    assert compared_count > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_and_anchors_exist(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append((path, anchor))
    assert broken_links == []


REFERENCE_MEMBERS = parse_reference_members()


@pytest.mark.parametrize("base_class", REFERENCE_MEMBERS, ids=lambda cls: cls.__name__)
def test_reference_lists_every_abstract_method_as_required(base_class):
    required_names = {
        name
        for ancestor in base_class.__mro__
        for name, (is_required, _) in REFERENCE_MEMBERS.get(ancestor, {}).items()
        if is_required
    }
    assert base_class.__abstractmethods__ - required_names == set()


@pytest.mark.parametrize("base_class", REFERENCE_MEMBERS, ids=lambda cls: cls.__name__)
def test_reference_members_exist_with_documented_argument_count(base_class):
    attribute_names = set(dir(base_class))
    for ancestor in base_class.__mro__:
        attribute_names.update(
            annotationlib.get_annotations(ancestor, format=annotationlib.Format.STRING)
        )
    for name, (_, arguments) in REFERENCE_MEMBERS[base_class].items():
        assert name in attribute_names
        if arguments:
            signature = inspect.signature(
                getattr(base_class, name), annotation_format=annotationlib.Format.STRING
            )
            argument_count = len(re.findall(r"[\w=]+", arguments))
            assert argument_count + 1 == len(signature.parameters), name  # including `self`


def test_reference_covers_every_extension_class():
    expected = """UserModel StateSpaceModel Family Model Problem ExactDraws ExponentialFamily
        ContinuousLatent Proposal Algorithm Amount Approximation Maximisation Iteration Convergence
        Sampler PointSet Deterministic Integrator MarginalLikelihood LikelihoodEvaluation"""
    assert {base_class.__name__ for base_class in REFERENCE_MEMBERS} == set(expected.split())


def test_every_registered_name_is_documented():
    text = read_all_pages()
    slots = [em.AMOUNTS, em.APPROXIMATIONS, em.MAXIMISATIONS, em.ITERATIONS, em.CONVERGENCES]
    names = [
        name
        for registry in [MODELS, ALGORITHMS, POINT_SETS, SAMPLERS, FAMILIES, INTEGRATORS, *slots]
        for name in registry.targets
    ]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_architecture_page_lists_every_subpackage():
    package, text = ROOT / "src" / "latentmc", (ROOT / "docs" / "architecture.md").read_text()
    entries = [path.name + "/" * path.is_dir() for path in package.glob("[a-z]*")]
    assert [entry for entry in entries if f"`{entry}`" not in text] == ["py.typed"]


def test_cited_python_files_exist():
    files = {path.as_posix() for path in ROOT.glob("[sbe]*/**/*.py")} | {"/FILE.py"}
    cited = set(re.findall(r"`([\w/]+\.py)`", read_all_pages()))
    assert [name for name in cited if not any(file.endswith(f"/{name}") for file in files)] == []
