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
from jitgemm.api import calls, prepared
from tests.conftest import forget
from tests.unit.arrays import integers, product
from tests.unit.fake_driver import INVALID, RESIDENT_CLUSTERS


@pytest.fixture
def wide(gpu):
    """Operands with more tiles than a GPU has SMs."""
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


def test_constant_b_is_never_inferred_and_needs_no_other_kernel(gpu, wide):
    jitgemm.gemm(*wide)
    compiles = jitgemm.stats().compiles
    jitgemm.gemm(*wide, constant_b=True)
    jitgemm.gemm(*wide)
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


def test_a_warm_call_does_no_planning_hashing_or_file_access(gpu, wide, monkeypatch):
    jitgemm.gemm(*wide)
    with monkeypatch.context() as patch:
        for owner, name in ((calls, "resolve"), (hashlib, "sha256"), (builtins, "open"), (os, "listdir")):
            patch.setattr(owner, name, None)
        jitgemm.gemm(*wide)
    assert len(gpu.launches) == 2


def test_memory_is_bounded_however_many_shapes_pass_and_a_hot_one_stays(gpu, monkeypatch):
    monkeypatch.setattr(prepared, "GENERATION", 5)
    planned, resolve = [], calls.resolve
    monkeypatch.setattr(calls, "resolve", lambda problem, *rest: planned.append(problem.m) or resolve(problem, *rest))
    b = gpu.array(integers(8, 8))
    for m in range(2, 40):
        jitgemm.gemm(gpu.array(integers(1, 8)), b)
        jitgemm.gemm(gpu.array(integers(m, 8)), b)
    assert len(calls.prepared_calls) <= 10
    assert planned == list(range(1, 40))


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
