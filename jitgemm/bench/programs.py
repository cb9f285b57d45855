"""The kernels that run with the GEMMs in a benchmark: one that holds SMs, and the peer's activation."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from jitgemm import process
from jitgemm.errors import Error
from jitgemm.gpu import driver
from jitgemm.jit.program import Program
from jitgemm.kernels.epilogue import activation_constants
from jitgemm.kernels.family import TEMPLATES
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.problem import Problem

_LONGEST_HOLD_SECONDS = 30
_ACTIVATION_THREADS = 256


@contextlib.contextmanager
def holding(sms: int) -> Iterator[None]:
    """Keeps `sms` SMs from the work that the block queues on the current stream. The block must not synchronise."""
    if not sms:
        yield
        return
    flags = torch.zeros(2, device="cuda", dtype=torch.int32)
    release = functools.partial(flags[:1].fill_, 1)
    release()  # loading its kernel later would wait for the holder
    flags.zero_()
    smem_bytes, side = driver.current_target().smem_per_cta(), torch.cuda.Stream()
    torch.cuda.synchronize()
    shape: dict[str, Any] = {"grid": sms, "block": 32, "shared_bytes": smem_bytes}
    _program("holder").launch(flags.data_ptr(), _LONGEST_HOLD_SECONDS * 10**9, stream=side, **shape)
    time.sleep(0.005)  # so that it has its SMs first
    try:
        yield
    finally:
        release()
        torch.cuda.synchronize()
    if flags[1]:
        raise Error(f"the race outlasted the {_LONGEST_HOLD_SECONDS} s for which SMs are held; use fewer rounds")


def activate(activation: str, sums: Any, out: Any) -> None:
    """A gated one, for packed bf16 matrices, whose rows are multiples of 16 bytes."""
    rows, vectors = out.shape[0], out.shape[1] // 8
    grid = (ceil_div(vectors, _ACTIVATION_THREADS), rows)
    _program("gate", activation).launch(sums, out, vectors, grid=grid, block=_ACTIVATION_THREADS)


@process.once
def _program(name: str, activation: str | None = None) -> Program:
    of_activation = activation_constants(Problem(1, 2, 1, activation=activation).traits)
    constants = {"activation": of_activation, "epilogue_dtype": "fp32"}
    program = Program(TEMPLATES / "bench" / f"{name}.cu", name, constants=constants)
    program.compile()  # which may compile even where calls are forbidden to
    return program
