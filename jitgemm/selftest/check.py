"""Runs self-test cases on the GPU. As a process, it reads them from stdin and answers each with a line of JSON."""

import json
import os
import pickle
import sys

import numpy as np

from jitgemm.arrays.array import allocate
from jitgemm.arrays.host import copy_to_device, download
from jitgemm.dispatch.epilogue_operands import slot_names
from jitgemm.dispatch.plan import Plan
from jitgemm.errors import DriverError, Error
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.packing.weight import PackedWeight
from jitgemm.selftest.buffer import UNWRITTEN, VECTOR, Buffer
from jitgemm.selftest.cases import Case
from jitgemm.selftest.layer_cases import LayerCase
from jitgemm.selftest.layer_check import fault_in_layer
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import OPERANDS, SLOTS
from jitgemm.spec.problem import Problem
from jitgemm.testing.packed import packed_for
from jitgemm.testing.reference import Reference
from jitgemm.testing.values import NAN, Values, exact_values, from_bits, rounded, to_bits


def _packed_weight(problem: Problem, generator: np.random.Generator, device: int) -> tuple[PackedWeight, Values | None]:
    """And its unpacked values as `b`, or None if those are not near what was packed."""
    assert problem.packing
    shape, bits = problem.packing.shape, problem.packing.blocks.known.bits
    # The few tiny ones make "lossless" list exceptions, and overflow.
    values = rounded(generator.normal(0, 2, shape) * np.where(generator.random(shape) < 0.002, 2**-20, 1), "bf16")
    plain = allocate(shape, "bf16", device)
    copy_to_device(plain.pointer, to_bits(values, "bf16"))
    weight = packed_for(problem, plain)
    unpacked = download(weight.unpack())
    allowed = 0 if problem.b_format == "lossless" else np.abs(values).max() * 2 ** (-bits / 2)
    return weight, unpacked.swapaxes(-1, -2) if (np.abs(unpacked - values) <= allowed).all() else None


def fault_in(case: Case | LayerCase, device: int) -> str | None:
    """What is wrong with this case's result, or None. The device's context must be current."""
    if isinstance(case, LayerCase):
        return fault_in_layer(case, device)
    problem, traits, generator = case.problem, case.problem.traits, np.random.default_rng(case.seed)
    # A plan keeps to the kernel that was drawn. `gemm` would read a vector in another layout, and compile again.
    plan = Plan(problem, driver.device(device).target, case.options)
    buffers: dict[str, Buffer] = {}
    values, packed = {}, {}
    if problem.b_format:
        packed["b"], unpacked = _packed_weight(problem, generator, device)
        if unpacked is None:
            return "the weight does not unpack to values near those that were packed"
        values["b"] = unpacked
    for name in (name for name in OPERANDS if traits.dtype_of(name) and name not in packed):
        placement = (
            case.operands[SLOTS.index(name)]
            if name in SLOTS
            else getattr(case, name)
            if len(OPERANDS[name].axes) == 2
            else VECTOR
        )
        shape, dtype, poison = problem.array_shape(name), traits.dtype_of(name), UNWRITTEN if name == "out" else NAN
        buffer = buffers[name] = Buffer(shape, str(dtype), placement, poison, device) if placement else buffers["out"]
        if name == "groups":
            buffer.fill(np.array(case.groups))
        elif name != "out" and (name != "c" or case.beta):  # or c stays poison, and must not be read
            values[name] = exact_values(problem, name, buffer.stored, generator)
            buffer.fill(values[name])
    if plan.workspace_bytes:
        buffers["workspace"] = Buffer((plan.workspace_bytes,), "int8", VECTOR, NAN, device)

    arrays = {name: buffer.upload() for name, buffer in buffers.items()}
    numbers = {slot: float(generator.integers(1, 4)) for slot, kind in problem.slots.items() if not kind}
    operands = {name: numbers.get(slot) or arrays.pop(slot) for slot, name in slot_names(problem.activation).items()}
    plan(**arrays, **packed, operands=operands, alpha=case.alpha, beta=case.beta, stream=0)
    out, alignment = buffers["out"], problem.rows.alignments[0]
    expected = Reference(
        problem,
        values | numbers,
        alpha=case.alpha,
        beta=case.beta,
        groups=case.groups,
        alignment=alignment,
        exact_sums=not packed,
    ).whole(before=out.values)
    driver.call("cuStreamSynchronize", LEGACY_STREAM)

    strays = [buffers[name].download(name) for name in ("out", "workspace") if name in buffers]
    size = DTYPES[traits.out_dtype].bytes
    (unwritten,) = from_bits(np.full(size, UNWRITTEN, np.uint8).view(f"u{size}"), traits.out_dtype)
    return "; ".join(filter(None, (expected.fault_in(out.values, unwritten=unwritten), *strays))) or None


def main() -> None:
    # Whatever else prints, a kernel included, goes to stderr and cannot be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    device, cases = pickle.load(sys.stdin.buffer)
    with driver.on_device(device):
        for case in cases:
            try:
                fault = fault_in(case, device)
                answer = ("wrong", fault) if fault else ("right", "")
            except DriverError as error:  # the context may be lost, so the parent starts a new process
                answer = ("crashed", str(error))
            except Error as error:
                answer = ("error", str(error))
            print(json.dumps(answer), file=answers, flush=True)
            if answer[0] == "crashed":
                os._exit(1)  # a lost context cannot even be popped


if __name__ == "__main__":
    main()
