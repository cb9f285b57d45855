"""How many torch calls are remembered, and in how much memory, on the fake driver."""

import tracemalloc

import pytest

import jitgemm
from jitgemm import process
from tests.unit.fake_driver import OK

torch = pytest.importorskip("torch")


@pytest.fixture
def call(cuda, monkeypatch):
    """A linear layer on that many rows. The fake driver neither carries it out nor records it."""
    monkeypatch.setattr(cuda, "cuLaunchKernelEx", lambda *arguments: (OK,))
    x, weight = torch.zeros(400, 256, dtype=torch.bfloat16), torch.zeros(256, 256, dtype=torch.bfloat16)
    return lambda m: jitgemm.linear(x[:m], weight)


def test_380_shapes_that_take_turns_are_planned_once(call, calls_to):
    planned, sizes = calls_to("planning"), range(1, 381)
    for m in (*sizes, *sizes, *sizes):
        call(m)
    assert [problem.m for problem, *_ in planned] == list(sizes)


def test_all_remembered_calls_fit_in_9_mb(call):
    sizes = range(200, 300)
    jitgemm.preload(jitgemm.Problem(1, 256, 256), m=sizes)
    call(1)
    tracemalloc.start()
    try:
        for m in sizes:
            call(m)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # There are two generations, and a call takes two entries: one by its signatures and one for its shortcut.
    assert kept / len(sizes) * process.GENERATION < 9e6
