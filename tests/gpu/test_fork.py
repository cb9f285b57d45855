"""Where there is a driver, compiling must leave it alone: CUDA fails in a child forked after cuInit."""

import pytest

from tests.processes import check_that_compiles_repeat_and_leave_no_trace, result, start

LAUNCH = """
def launches_correctly():
    import numpy as np
    x = (np.arange(8 * 64).reshape(8, 64) % 251).astype(np.float16)
    return np.array_equal(jitgemm.linear(x, np.eye(64, dtype=np.float16)[::-1].copy()), x[:, ::-1])
def child_launches():
    return os.waitpid(forked(launches_correctly), 0)[1] == 0
"""

MOMENTS = {
    "after the import": "outcome = child_launches()",
    "after a compile": "fetch_one(); outcome = child_launches()",
    "during a compile": "with compiling_in_a_thread(planned(), 'compile_source'): outcome = child_launches()",
}


@pytest.mark.parametrize("code", MOMENTS.values(), ids=MOMENTS)
def test_a_forked_child_compiles_and_launches(cache_dir, code):
    assert result(start(f"{LAUNCH}{code}\nprint(json.dumps([outcome, launches_correctly()]))")) == [True, True]


def test_compiling_does_not_initialise_the_driver(cache_dir):
    code = """
fetch_one()
from cuda.bindings import driver
print(json.dumps(driver.cuDeviceGetCount()[0].name))
"""
    assert result(start(code)) == "CUDA_ERROR_NOT_INITIALIZED"


def test_compiles_repeat_in_parallel_and_leave_no_trace_beside_a_driver(cache_dir, tmp_path):
    check_that_compiles_repeat_and_leave_no_trace(tmp_path)
