"""The shape of the project: which way imports run, what is declared, and what its files speak of."""

import ast
import functools
import graphlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = SETTINGS["project"]["optional-dependencies"]

# All that the lower layers may import from the package, besides themselves.
BASE = {"errors", "units"}
LAYERS = {
    "errors": set(),
    "units": set(),
    "blocks": BASE,
    "options": BASE,
    "kernel": BASE | {"blocks"},
    "graph": BASE | {"blocks", "kernel"},
    "ops": BASE | {"blocks", "kernel", "graph"},
    "scheduler": BASE | {"blocks", "kernel", "graph", "options"},
}
# The only parts that may import each of the upper layers.
USERS = {"linalg": {"genomics", "cli"}, "genomics": {"cli"}, "cli": {"__main__"}}
# Dask's extra brings the first. The second is used if the user has it, and an error says how to get it.
UNDECLARED = {"distributed", "hdf5plugin"}


def sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sources("ooc")}


@functools.cache
def tree(path):
    return ast.parse(path.read_text("utf-8"))


@functools.cache
def imports(path, top_only=False):
    """Absolute names. `from a import b` gives `a.b` if that is a module of ours, else `a`."""
    found = set()
    for node in tree(path).body if top_only else ast.walk(tree(path)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            base = ".".join([*package, *filter(None, [node.module])])
            found.update(name if (name := f"{base}.{a.name}") in MODULES else base for a in node.names)
    return found


def part(module):
    """The folder or file just under the package; "" for the public namespace itself."""
    return "".join(module.split(".")[1:2])


def crossings():
    for module, path in MODULES.items():
        for name in imports(path):
            if name.split(".")[0] == "ooc" and part(name) != part(module):
                yield module, name


def distributions(requirements):
    return {re.match(r"[\w.-]+", text)[0].lower().replace("-", "_") for text in requirements}


def outside(path, top_only=False):
    names = {name.split(".")[0].lower() for name in imports(path, top_only)}
    return names - sys.stdlib_module_names - {"ooc"}


def test_lower_layers_import_only_what_is_below_them():
    wrong = [(a, b) for a, b in crossings() if part(a) in LAYERS and part(b) not in LAYERS[part(a)]]
    assert wrong == []


def test_nothing_below_imports_the_upper_layers():
    assert [(a, b) for a, b in crossings() if part(b) in USERS and part(a) not in USERS[part(b)]] == []


def test_imports_form_no_cycle():
    needs = {module: imports(path, True) & MODULES.keys() - {module} for module, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(needs).static_order()) == MODULES.keys()


def test_every_module_says_what_it_is_for():
    assert [module for module, path in MODULES.items() if not ast.get_docstring(tree(path))] == []


def test_the_core_imports_only_core_dependencies_at_the_top():
    core = distributions(SETTINGS["project"]["dependencies"])
    # xarray itself loads its plugin, and `ooc.genomics` first checks for its extra.
    own = {"xarray_plugin": {"xarray"}, "genomics": distributions(EXTRAS["genomics"])}
    missing = {m: outside(path, True) - core - own.get(part(m), set()) for m, path in MODULES.items()}
    assert {module: names for module, names in missing.items() if names} == {}


@pytest.mark.parametrize(
    ("folder", "groups"), [("ooc", []), ("tests", ["test"]), ("examples", ["test"]), ("bench", ["bench"])]
)
def test_every_import_is_declared(folder, groups):
    lists = [SETTINGS["project"]["dependencies"], *EXTRAS.values()]
    lists += [SETTINGS["dependency-groups"][group] for group in groups]
    known = UNDECLARED.union(*map(distributions, lists), [folder])
    if folder != "ooc":
        known |= {path.stem for path in sources(folder)}
    paths = [path for path in sources(folder) if path != MODULES["ooc.xarray_plugin"]]
    assert {path.name: outside(path) - known for path in paths if outside(path) - known} == {}


def test_errors_name_extras_that_exist_and_all_has_each_but_cuda():
    named = {
        node.args[1].value
        for path in MODULES.values()
        if "ooc.blocks.extras" in imports(path)
        for node in ast.walk(tree(path))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").lstrip("_") == "require"
    }
    (everything,) = EXTRAS["all"]
    assert named == set(re.findall(r"\w+", everything)[1:]) == EXTRAS.keys() - {"all", "cuda"}


def test_no_file_holds_a_diary_or_one_machines_paths():
    unwanted = re.compile(
        r"(?<![\w.])/(?:work|root|home/\w+|Users/\w+|opt/wheels)/"
        r"|\b(?:this|last|next|previous|earlier) session\b|\bsub-?agents?\b|\bissues? #?\d+\b"
        r"|\b(?-i:TODO|FIXME)\b",
        re.IGNORECASE,
    )
    paths = [ROOT / name for name in ("README.md", "Makefile", "pyproject.toml", ".ci/run")]
    paths += [path for folder in ("ooc", "tests", "bench", "examples") for path in sources(folder)]
    paths += (ROOT / "docs").glob("*.md")
    paths.remove(Path(__file__).resolve())
    assert [(path.name, found) for path in paths for found in unwanted.findall(path.read_text("utf-8"))] == []
