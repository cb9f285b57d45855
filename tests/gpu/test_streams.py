"""Order against other work: streams, threads and programmatic dependent launch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import jitgemm
from jitgemm import Config
from jitgemm.jit.build import Build
from tests.conftest import forget
from tests.gpu.exact import integers
from tests.gpu.neighbours import slow_copy


def result_after_a_slow_producer(torch, late, **options):
    """Whether the result is right when a kernel that triggers early is still to write the operand `late`."""
    arrays = {"x": integers(32, 256), "weight": integers(128, 256), "c": integers(32, 128), "bias": integers(128)}
    arrays["out"] = integers(32, 128)
    fresh = integers(*arrays[late].shape)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        jitgemm.linear(**arrays, **options)
        slow_copy(torch, arrays[late], fresh)
        jitgemm.linear(**arrays, **options)
        stream.synchronize()
        expected = arrays["x"].float() @ arrays["weight"].float().T + arrays["c"] + arrays["bias"]
        return torch.equal(arrays["out"], expected.bfloat16())


@pytest.mark.parametrize("config", [Config(split_k=1, cluster=(1, 1)), Config(split_k=2)], ids=["plain", "split"])
@pytest.mark.parametrize("late", ["x", "weight", "c", "bias", "out"])
def test_nothing_is_touched_before_the_previous_kernel_ends(torch, late, config):
    assert result_after_a_slow_producer(torch, late, config=config)
    if late != "weight":
        assert result_after_a_slow_producer(torch, late, config=config, constant_b=True)


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_without_its_wait_a_kernel_fails_that_check_for_every_operand(torch, cache_dir, monkeypatch, kernel):
    def render_without_the_wait(build, render=Build.render):
        source = render(build)
        assert ("griddepcontrol.wait;" in source) == build.entry.startswith("jitgemm_")  # the producer has none
        return source.replace("griddepcontrol.wait;", "")

    monkeypatch.setattr(Build, "render", render_without_the_wait)
    config = Config(kernel=kernel, split_k=1)
    for late in ("x", "weight", "c", "bias", "out"):
        assert not all(result_after_a_slow_producer(torch, late, config=config) for _ in range(20)), late


@pytest.mark.hopper
def test_constant_b_really_reads_early_unless_overlap_is_off(torch, monkeypatch):
    # Overlap is allowed, not guaranteed: on a GPU that other processes share, the first kernel may end before the
    # second is scheduled. Hence the retries, here and above.
    assert not all(result_after_a_slow_producer(torch, "weight", constant_b=True) for _ in range(20))
    assert result_after_a_slow_producer(torch, "weight", constant_b=True, sm_count=100)
    monkeypatch.setenv("JITGEMM_PDL", "0")
    forget()
    assert result_after_a_slow_producer(torch, "weight", constant_b=True)
    forget()


def test_a_chain_of_layers_sees_each_result(torch):
    shuffle = torch.eye(1024, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    start = integers(48, 1024)
    x, y = start.clone(), torch.empty_like(start)
    for _ in range(250):
        jitgemm.linear(x, shuffle, out=y, constant_b=True)
        jitgemm.linear(y, shuffle, out=x, constant_b=True)
    assert torch.equal(x, start.roll(500, 1))


@pytest.mark.parametrize("explicit", [False, True])
def test_the_launch_joins_the_callers_stream(torch, explicit):
    x, weight, fresh = integers(32, 256), integers(128, 256), integers(32, 256)
    jitgemm.linear(x, weight, out_dtype="fp32")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        slow_copy(torch, x, fresh)
        if not explicit:
            result = jitgemm.linear(x, weight, out_dtype="fp32")
    if explicit:
        result = jitgemm.linear(x, weight, out_dtype="fp32", stream=side)
    side.synchronize()
    assert torch.equal(result, fresh.float() @ weight.float().T)


def test_threads_whose_first_cuda_call_this_is(torch):
    x, weight, out = integers(512, 32, 256), integers(128, 256), torch.empty(512, 32, 128, device="cuda")
    pairs = list(zip(x, out, strict=True))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda pair: jitgemm.linear(pair[0], weight, out=pair[1]), pairs))
    assert torch.equal(out, x.float() @ weight.float().T)


@pytest.mark.parametrize("warm", [False, True])
def test_a_new_thread_can_allocate_a_result_and_a_workspace_and_load_a_kernel(torch, warm):
    x, weight = integers(32, 1024), integers(128, 1024)
    options = {"config": Config(kernel="mma", split_k=2), "out_dtype": "fp32"}
    jitgemm.linear(x, weight, **options)
    if not warm:
        forget()
    with ThreadPoolExecutor(1) as new_thread:
        result = new_thread.submit(jitgemm.linear, x, weight, **options).result()
    assert torch.equal(result, x.float() @ weight.float().T)
