"""The separation of the library from the pipeline, and its description in docs/architecture.md."""

import re
import subprocess
import sys
import tomllib

from support import ROOT

PACKAGE = ROOT / "src" / "latentmc"
FIT_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
import latentmc
data = {"y": [1, 3, 2, 6, 7, 9, 4, 4, 6], "plot": list("aaabbbccc")}
result = latentmc.fit(data, "y ~ 1 + (1|plot)", family="gaussian")
result.confint(), result.predict(), result.residuals(), result.plot()
prefixes = ("latentmc.pipeline", "latentmc.commands", "snakemake")
print(result.status, [name for name in sys.modules if name.startswith(prefixes)])
"""


def read_documented_packages():
    text = (ROOT / "docs" / "architecture.md").read_text()
    return re.findall(r"^\| `([\w/]+)/`", text, re.MULTILINE)


def test_fit_imports_no_pipeline_module_and_needs_no_posix_module():
    """A `None` in `sys.modules` makes the import fail, as it would on Windows."""
    assert subprocess.check_output([sys.executable, "-c", FIT_SCRIPT], text=True) == "ok []\n"


def test_documented_packages_are_those_in_the_tree():
    packages = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")]
    assert sorted(read_documented_packages()) == sorted(path.as_posix() for path in packages)


def test_documented_order_is_that_of_the_import_contracts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    outer, inner = (c for c in project["tool"]["importlinter"]["contracts"] if "layers" in c)
    documented = read_documented_packages()
    for prefix, contract in (("", outer), ("pipeline/", inner)):
        layers = [prefix + layer.split()[0] for layer in contract["layers"]]
        packages = [layer for layer in layers if (PACKAGE / layer).is_dir()]
        assert [name for name in documented if name in packages] == packages != []
