"""The public names are imported on first use, which a fork cannot cut in half."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import jitgemm
from tests.processes import after_a_bare_import, result, start


def test_importing_and_listing_run_next_to_none_of_the_package():
    code = """
assert set(jitgemm.__all__) <= set(dir(jitgemm)) and not hasattr(jitgemm, "gemn")
print(json.dumps(sorted(name for name in sys.modules if name.startswith(("jitgemm", "numpy", "typing")))))
"""
    assert after_a_bare_import(code) == ["jitgemm", "jitgemm.forks"]


@pytest.mark.parametrize(
    "first_use",
    [
        "from jitgemm import *; assert gemm is jitgemm.gemm",
        "import pydoc; assert 'class Problem' in pydoc.plain(pydoc.render_doc(jitgemm))",
        "import pickle; assert pickle.loads(pickle.dumps(jitgemm.Problem(1, 2, 3))).k == 3",
        "from concurrent.futures import *; list(ThreadPoolExecutor(8).map(getattr, [jitgemm] * 99, jitgemm.__all__))",
    ],
)
def test_the_first_use_works_and_leaves_an_ordinary_attribute(first_use):
    assert after_a_bare_import(f"{first_use}\nprint(json.dumps(vars(jitgemm)['Problem'].__name__))") == "Problem"


def test_type_checkers_see_each_public_name_where_it_is_defined():
    imports = [node for node in ast.walk(ast.parse(Path(jitgemm.__file__).read_text())) if type(node) is ast.ImportFrom]
    seen = {alias.name: node.module for node in imports for alias in node.names}
    assert {name: importlib.import_module(seen.get(name, seen["*"])).__file__ for name in jitgemm.__all__} == {
        name: inspect.getsourcefile(getattr(jitgemm, name)) for name in jitgemm.__all__
    }


def test_a_child_forked_during_another_threads_first_use_can_plan(cache_dir):
    code = """
importing = threading.Event()
def dawdle(event, arguments):
    if event == "import" and arguments[0].startswith("numpy.") and not importing.is_set():
        importing.set()
        time.sleep(0.1)
sys.addaudithook(dawdle)
def plan():
    return jitgemm.plan(jitgemm.Problem(8, 512, 512), target="h100")
thread = threading.Thread(target=plan)
thread.start()
assert importing.wait(60)
print(os.waitpid(forked(plan), 0)[1])
"""
    assert result(start(code)) == 0


def test_ctrl_c_while_the_commands_are_imported_exits_130():
    code = """
def interrupt(event, arguments):
    if event == "import" and arguments[0] == "jitgemm.spec.problem":
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
from jitgemm.cli import main
print(main(["--version"]))
"""
    assert after_a_bare_import(code) == 130
