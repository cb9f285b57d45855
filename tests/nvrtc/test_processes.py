"""What only a fresh process, or several, can show."""

import shutil

from tests.processes import CHECKOUT, after_a_bare_import, check_that_compiles_repeat_and_leave_no_trace, result, start


def test_importing_loads_nothing_heavy_starts_no_thread_and_writes_nothing(cache_dir):
    assert result(start("print(json.dumps([loaded(), threading.active_count()]))")) == [[], 1]
    assert not cache_dir.exists()


def test_a_later_process_hits_without_the_compilers_imports(cache_dir):
    code = "print(json.dumps([fetch_one().compiled, loaded(), 'libcuda.so' in open('/proc/self/maps').read()]))"
    compiled, _, _ = result(start(code, PYTHONHASHSEED="1"))
    assert compiled
    assert result(start(code, PYTHONHASHSEED="2")) == [False, ["numpy"], False]


def test_a_hit_imports_neither_filelock_nor_jinja2_and_a_miss_imports_both(cache_dir):
    code = """
jitgemm.Program("__global__ void idle() {}", "idle").compile("h100")
jitgemm.warm("8x64x64", target="h100", sm_count=132)
jitgemm.explain(jitgemm.Problem(8, 64, 64), target="h100")
print(json.dumps(sorted({"filelock", "jinja2"} & set(sys.modules))))
"""
    assert [after_a_bare_import(code) for _ in range(2)] == [["filelock", "jinja2"], []]


def test_processes_that_miss_together_compile_once(cache_dir):
    code = """
import numpy, zlib
print(flush=True)
sys.stdin.readline()
fetched = fetch_one()
print(json.dumps([fetched.compiled, zlib.crc32(fetched.entry.cubin)]))
"""
    processes = [start(code) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    compiled, checksums = zip(*map(result, processes), strict=True)
    assert (sum(compiled), len(set(checksums))) == (1, 1)
    assert [path.suffix for path in cache_dir.glob("v1/nvrtc-*/*")] == [".kernel"]


def test_the_chosen_compiler_is_the_one_that_runs():
    code = """
from jitgemm.jit import toolchain
print(json.dumps([toolchain.chosen_major(), toolchain.installed_version(), toolchain.load().version]))
"""
    major, installed, loaded = result(start(code))
    assert loaded.startswith(f"{major}.")
    assert installed in (None, loaded)


def test_a_cache_still_hits_after_it_and_the_installation_have_moved(cache_dir, tmp_path):
    code = "print(json.dumps([fetch_one().compiled, jitgemm.__file__]))"
    assert result(start(code))[0]
    package = shutil.copytree(CHECKOUT / "jitgemm", tmp_path / "site-packages" / "jitgemm")
    shutil.copytree(CHECKOUT / "templates", package / "templates")  # as a wheel has them
    moved = cache_dir.rename(tmp_path / "moved")
    there = start(code, cwd=moved, PYTHONPATH=str(package.parent), JITGEMM_CACHE_DIR=str(moved))
    assert result(there) == [False, str(package / "__init__.py")]


def test_children_forked_before_during_and_after_a_compile_can_compile(cache_dir):
    code = """
kernel = planned()
def fork_a_compile():
    return forked(lambda: rebuild(kernel).compiled)
children = [fork_a_compile()]
# The first compile is still importing when the fork comes, and the second is inside NVRTC.
for stage in ("render", "compile_source"):
    with compiling_in_a_thread(kernel, stage):
        children.append(fork_a_compile())
children.append(fork_a_compile())
print(json.dumps([os.waitpid(child, 0)[1] for child in children]))
"""
    assert result(start(code)) == [0, 0, 0, 0]


def test_whatever_is_imported_on_first_use_holds_off_forks(cache_dir, tmp_path):
    code = f"""
import os, threading
from jitgemm import forks
exposed = []
def note(event, arguments):
    if event == "import" and threading.get_ident() not in forks._working:
        exposed.append(arguments[0])
def watched(call, *arguments, **options):
    start = len(exposed)
    call(*arguments, **options)
    return exposed[start:]
sys.addaudithook(note)
found = watched(getattr, jitgemm, "gemm")
problem = jitgemm.Problem(8, 64, 64, "fp16")
found += watched(jitgemm.configs, problem, target="a100")
found += watched(jitgemm.warm, "llama-3-8b", target="h100", dry_run=True)
found += watched(jitgemm.warm, problem, target="h100", sm_count=132)
found += watched(jitgemm.explain, problem, target="h100")

from jitgemm.gpu import driver
found += watched(driver.bindings)
from tests.unit.arrays import integers
from tests.unit.fake_driver import FakeDriver
fake = FakeDriver()
driver.bindings = lambda: fake
os.environ["JITGEMM_RECORD"] = {str(tmp_path / "calls")!r}
jitgemm.freeze()
def miss(x):
    try:
        jitgemm.linear(x, x)
    except jitgemm.MissError:
        return
    raise AssertionError
found += watched(miss, integers(32, 32))
print(json.dumps(found))
"""
    assert after_a_bare_import(code) == []


def test_compiles_repeat_in_parallel_and_leave_no_trace(cache_dir, tmp_path):
    check_that_compiles_repeat_and_leave_no_trace(tmp_path)
