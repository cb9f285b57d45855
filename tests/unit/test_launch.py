"""Grids, attributes, streams, devices and threads, against the fake driver."""

import builtins
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config
from tests.conftest import forget
from tests.unit import fake_driver
from tests.unit.arrays import integers, product
from tests.unit.fake_driver import INVALID, RESIDENT_CLUSTERS


@pytest.fixture
def wide(gpu, monkeypatch):
    """Operands with more tiles than a GPU has SMs. Their product is not worked out."""
    monkeypatch.setattr(fake_driver, "emulate", lambda *arguments: None)
    return gpu.array(integers(1024, 8)), gpu.array(integers(8, 2048))


@pytest.mark.parametrize("ctas_per_sm", [1, 2])
@pytest.mark.parametrize(("cluster", "split_k"), [((1, 1), 1), ((2, 1), 1), ((1, 2), 1), ((2, 2), 1), ((1, 1), 3)])
def test_occupancy_never_overrides_sm_count(gpu, wide, cluster, split_k, ctas_per_sm):
    gpu.ctas_per_sm = ctas_per_sm
    size = cluster[0] * cluster[1] * split_k
    config = Config(tile=(64, 64, 64), cluster=cluster, split_k=split_k)
    for sm_count in (4, 7, 64, 113, 131):
        jitgemm.gemm(*wide, config=config, sm_count=sm_count, out_dtype="fp32")
        launch = gpu.launches[-1]
        assert launch.cluster == size
        assert launch.ctas == min(sm_count // size, RESIDENT_CLUSTERS[size] * ctas_per_sm) * size
    for sm_count in (None, 132, 500):
        jitgemm.gemm(*wide, config=config, sm_count=sm_count, out_dtype="fp32")
        assert gpu.launches[-1].ctas == RESIDENT_CLUSTERS[size] * ctas_per_sm * size


def test_the_grid_is_no_larger_than_the_problem(gpu):
    jitgemm.gemm(
        gpu.array(integers(65, 8)),
        gpu.array(integers(8, 136)),
        config=Config(tile=(64, 64, 64), split_k=1, cluster=(1, 1)),
    )
    assert gpu.launches[-1].ctas == 2 * 3


@pytest.mark.parametrize(
    ("variable", "sm_count", "overlaps"), [("", None, True), ("1", 132, True), ("0", None, False), ("1", 131, False)]
)
def test_launches_overlap_unless_capped_or_switched_off(gpu, wide, monkeypatch, variable, sm_count, overlaps):
    monkeypatch.setenv("JITGEMM_PDL", variable)
    jitgemm.gemm(*wide, sm_count=sm_count)
    assert (gpu.launches[-1].pdl, gpu.launches[-1].fields.overlap_next) == (overlaps, overlaps)


@pytest.mark.parametrize(
    ("tile", "split_k", "hands_over"),
    [((128, 256, 64), 1, [True]), ((128, 256, 64), 2, [False, False]), ((64, 64, 32), 1, [False])],
    ids=["one CTA to an SM", "shared K", "several CTAs to an SM"],
)
def test_a_portable_kernel_lets_the_next_start_only_where_it_cannot_crowd(gpu, tile, split_k, hands_over):
    config = Config(kernel="mma", tile=tile, split_k=split_k, stream_k=False)
    jitgemm.gemm(gpu.array(integers(8, 512)), gpu.array(integers(512, 8)), config=config)
    assert [(launch.pdl, launch.fields.overlap_next) for launch in gpu.launches] == [(True, x) for x in hands_over]


def test_constant_b_is_never_inferred_and_needs_no_other_kernel(gpu, wide):
    config = Config(tile=(128, 128, 64), warp_tile=(64, 128, 64), cluster=(1, 1), split_k=1, swap_ab=False)
    jitgemm.gemm(*wide, config=config)
    compiles = jitgemm.stats().compiles
    jitgemm.gemm(*wide, config=config, constant_b=True)
    jitgemm.gemm(*wide, config=config)
    assert [launch.fields.constant_b for launch in gpu.launches] == [False, True, False]
    assert jitgemm.stats().compiles == compiles


def test_each_call_takes_its_own_stream_and_none_synchronises(gpu, wide):
    for stream in (5, None, gpu.CUstream(7), 0):
        jitgemm.gemm(*wide, stream=stream)
    assert [launch.stream for launch in gpu.launches] == [5, 0, 7, 0]
    assert gpu.synchronized == []


def test_the_arrays_choose_the_device_and_the_callers_context_is_restored(gpu):
    gpu.cuCtxPushCurrent(0)
    a, b = integers(4, 8), integers(8, 8)
    for device in (1, 0, 1):
        result = jitgemm.gemm(gpu.array(a, device), gpu.array(b, device))
        assert (result.device, gpu.launches[-1].device, gpu.contexts) == (device, device, [0])


def test_a_plan_serves_each_device_from_one_compile_with_a_workspace_on_that_device(gpu, monkeypatch):
    plan = jitgemm.plan(jitgemm.Problem(4, 8, 512, "fp16", layout_b="row"), config=Config(kernel="mma", split_k=2))
    allocated_on, allocate = [], gpu.cuMemAllocAsync
    monkeypatch.setattr(gpu, "cuMemAllocAsync", lambda *x: allocated_on.append(gpu.contexts[-1]) or allocate(*x))
    gpu.cuCtxPushCurrent(0)
    compiles = jitgemm.stats().compiles
    for seed, device in enumerate((1, 0, 1, 0)):
        a, b, out = integers(4, 512, seed=seed), integers(512, 8, seed=seed), integers(4, 8)
        arrays = [gpu.array(each, device) for each in (a, b, out)]
        plan(*(arrays if seed < 2 else (each.pointer for each in arrays)))
        assert_array_equal(out, product(a, b))
    assert [launch.device for launch in gpu.launches] == [1, 1, 0, 0, 1, 1, 0, 0]
    assert (allocated_on, gpu.contexts, jitgemm.stats().compiles - compiles) == ([1, 0, 1, 0], [0], 1)


@pytest.mark.parametrize("stray", ["b", "c", "bias", "out"])
def test_an_operand_on_another_device_is_refused(gpu, stray):
    shapes = {"a": (8, 8), "b": (8, 8), "c": (8, 8), "bias": (8,), "out": (8, 8)}
    with pytest.raises(jitgemm.ArgumentError, match=f"a is on GPU 0 but {stray} on GPU 1"):
        jitgemm.gemm(**{name: gpu.array(integers(*shape), int(name == stray)) for name, shape in shapes.items()})
    assert not gpu.launches


def test_a_failure_on_another_device_restores_the_callers_context_and_capture_mode(gpu):
    gpu.cuCtxPushCurrent(0)
    gpu.launch_status, mode = INVALID, gpu.capture_mode
    with pytest.raises(jitgemm.DriverError):
        jitgemm.gemm(gpu.array(integers(4, 8), 1), gpu.array(integers(8, 8), 1))
    assert (gpu.contexts, gpu.capture_mode) == ([0], mode)


def test_calls_beside_a_capture_leave_it_whole(gpu):
    gpu.capturing.add(5)
    a, b = integers(4, 512), integers(512, 8)
    assert_array_equal(jitgemm.gemm(a, b, config=Config(kernel="mma", split_k=2)), product(a, b))
    assert gpu.spoilt_by == []


def test_a_capture_waits_on_the_host_for_an_array_that_was_written_outside_it(gpu):
    a, b, out = (gpu.array(integers(8, 8)) for _ in range(3))
    jitgemm.gemm(a, b, out=out, stream=7)
    gpu.capturing.add(5)
    jitgemm.gemm(out, b, out=a, stream=5)
    assert (gpu.synchronized, gpu.spoilt_by, gpu.launches[-1].stream) == ([7], [], 5)


def test_what_cannot_be_captured_is_refused_before_it_spoils_the_capture(gpu):
    a, b, out = (gpu.array(integers(8, 8)) for _ in range(3))
    gpu.capturing.add(5)
    for operands in ((a, b), (integers(8, 8), integers(8, 8))):
        with pytest.raises(jitgemm.ArgumentError, match="pass GPU arrays and out="):
            jitgemm.gemm(*operands, stream=5)
    jitgemm.gemm(a, b, out=out, stream=5)
    with pytest.raises(jitgemm.ArgumentError, match="pass the capturing stream"):
        jitgemm.gemm(out, b, out=a)
    assert (len(gpu.launches), gpu.spoilt_by, gpu.waits) == (1, [], [])


def test_threads_without_a_context_do_not_mix_their_arguments(gpu):
    b = gpu.array(integers(8, 16))
    inputs = [integers(4, 8, seed=seed) for seed in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda a: jitgemm.gemm(a, b), [gpu.array(a) for a in inputs]))
    assert_array_equal([gpu.read(result) for result in results], product(np.array(inputs), gpu.read(b)))


def test_a_kernel_is_compiled_once_then_read_from_disk_then_from_memory(gpu, wide):
    def counts_after_a_call():
        before = jitgemm.stats()
        jitgemm.gemm(*wide)
        return jitgemm.stats().compiles - before.compiles, jitgemm.stats().disk_hits - before.disk_hits

    assert counts_after_a_call() == (1, 0)
    assert counts_after_a_call() == (0, 0)
    forget()
    assert counts_after_a_call() == (0, 1)


def test_a_warm_call_does_no_planning_hashing_or_file_access(gpu, wide, monkeypatch, override):
    jitgemm.gemm(*wide)
    override("planning", None)
    with monkeypatch.context() as patch:
        for owner, name in ((hashlib, "sha256"), (builtins, "open"), (os, "listdir")):
            patch.setattr(owner, name, None)
        jitgemm.gemm(*wide)
    assert len(gpu.launches) == 2


def test_a_cold_shape_is_forgotten_however_many_pass_and_a_hot_one_stays(gpu, override, calls_to):
    override("recent calls", 5)
    planned, b, sizes = calls_to("planning"), gpu.array(integers(8, 8)), [*range(2, 40), *range(29, 1, -1)]
    for m in sizes:
        jitgemm.gemm(gpu.array(integers(1, 8)), b)
        jitgemm.gemm(gpu.array(integers(m, 8)), b)
    assert [problem.m for problem, *_ in planned] == [1, *sizes]


def test_an_sm_count_that_changes_in_place_is_read_on_each_call(gpu, wide):
    cap = np.array(64)
    for value in (64, 4):
        cap[...] = value
        jitgemm.gemm(*wide, sm_count=cap, alpha=np.float16(2))
        assert gpu.launches[-1].ctas <= value
    with pytest.raises(jitgemm.ArgumentTypeError, match="sm_count must be an integer"):
        jitgemm.gemm(*wide, sm_count=4.0)


def test_a_failed_launch_is_named_and_spoils_nothing(gpu):
    a, b = integers(4, 8), integers(8, 8)
    gpu.launch_status = INVALID
    with pytest.raises(jitgemm.DriverError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
        jitgemm.gemm(a, b)
    gpu.launch_status = 0
    assert_array_equal(jitgemm.gemm(a, b), product(a, b))
