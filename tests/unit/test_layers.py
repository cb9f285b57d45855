"""Each package imports only from the layers below its own, and no module imports itself by way of others."""

import ast
import graphlib
from pathlib import Path

import pytest

import jitgemm

LAYERS = [
    {"__main__"},
    {"cli"},
    {"integrations"},
    {"__init__"},
    {"api", "math"},
    {"tuning", "selftest", "bench", "explaining"},
    {"testing"},
    {"workloads"},
    {"dispatch"},
    {"planning", "packing"},
    {"kernels"},
    {"jit"},
    {"arrays"},
    {"gpu"},
    {"spec"},
    {"settings"},
    {"errors", "forks", "process", "text"},
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ROOT = Path(jitgemm.__file__).parent
SOURCES = {
    ".".join(("jitgemm", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path.read_text()
    for path in ROOT.rglob("*.py")
}


def imports_in(sources):
    """For each module, the modules that it imports anywhere, also inside functions."""

    def named(node):
        if isinstance(node, ast.Import):
            return [each.name for each in node.names]
        assert not node.level, "imports are absolute"
        return [name if (name := f"{node.module}.{each.name}") in sources else node.module for each in node.names]

    def of(source):
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom))
        return {name for node in nodes for name in named(node) if name in sources}

    return {module: of(source) for module, source in sources.items()}


IMPORTS = imports_in(SOURCES)


def package(module):
    return [*module.split("."), "__init__"][1]


def upward(imports):
    pairs = ((module, other) for module, others in imports.items() for other in others)
    return [(x, y) for x, y in pairs if package(x) != package(y) and DEPTHS[package(y)] <= DEPTHS[package(x)]]


def test_no_import_goes_up_or_sideways():
    assert upward(IMPORTS) == []
    assert set(map(package, SOURCES)) == set(DEPTHS)


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


def test_both_faults_would_be_noticed_inside_a_function():
    planted = {"jitgemm.jit.build": "def f():\n    from jitgemm.kernels import family", "jitgemm.kernels.family": ""}
    imports = IMPORTS | {"jitgemm.jit.build": imports_in(planted)["jitgemm.jit.build"]}
    assert upward(imports) == [("jitgemm.jit.build", "jitgemm.kernels.family")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


def test_only_the_settings_read_the_environment():
    assert [name for name, text in SOURCES.items() if "os.environ" in text or "getenv" in text] == ["jitgemm.settings"]


def test_no_function_rebinds_a_global_but_to_recover_from_a_fork():
    assert [name for name, text in SOURCES.items() if "\n    global " in text] == ["jitgemm.forks"]
