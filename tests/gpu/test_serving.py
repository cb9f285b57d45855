"""What a server relies on over a long life: nothing compiles, and nothing grows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jitgemm
from jitgemm.gpu import driver
from tests.gpu.exact import integers

N, K = 256, 256


@pytest.mark.parametrize("step", [43, pytest.param(1, marks=pytest.mark.lengthy)])
@pytest.mark.parametrize("sm_count", [None, 112, 129])
def test_a_cache_warmed_with_no_gpu_serves_every_m(torch, cache_dir, monkeypatch, sm_count, step):
    target = str(driver.device(0).target)
    code = f"import jitgemm; jitgemm.warm(jitgemm.Problem(1, {N}, {K}), m='all', target={target!r})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    monkeypatch.setenv("JITGEMM_ON_MISS", "error")

    x, weight = integers(131072, K), integers(N, K)
    expected = (x.float() @ weight.float().T).bfloat16()
    # The rows slide, so that what an earlier call left in the result's memory is wrong.
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    for m in (*range(1, 16385, step), len(x)):
        rows = slice(len(x) - m, None)
        wrong |= (jitgemm.linear(x[rows], weight, sm_count=sm_count) != expected[rows]).any()
    assert not wrong
    with pytest.raises(jitgemm.MissError):
        jitgemm.linear(x, weight, activation="relu")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def growth_over_a_million_calls():
    """As in a model, each value of M meets many layers. There are more values than jitgemm remembers."""
    import torch

    x, weights = integers(8192, K), list(integers(125, N, K))
    jitgemm.preload(jitgemm.Problem(1, N, K), m=range(1, 4001), sm_count=1000)
    for _ in range(2000):  # the driver and torch's allocator take their own memory once
        result = jitgemm.linear(x[:4000], weights[0])
    torch.cuda.synchronize()
    before = resident_megabytes()
    for step in range(8000):
        rows = x[step % 4096 :][: 1 + step * 1237 % 4000]
        for weight in weights:
            result = jitgemm.linear(rows, weight)
    torch.cuda.synchronize()
    growth = resident_megabytes() - before
    assert torch.equal(result, (rows.float() @ weight.float().T).bfloat16())
    return growth


@pytest.mark.lengthy
def test_a_million_warm_calls_grow_the_process_by_under_10_mb():
    # In a new process, whose heap has no room left over from other tests.
    code = f"from {__name__} import growth_over_a_million_calls as growth; print(growth())"
    megabytes = float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]))
    print(f"grew by {megabytes:.1f} MB")
    assert megabytes < 10
