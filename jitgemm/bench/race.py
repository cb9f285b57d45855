"""One race between jitgemm and its peers."""

from dataclasses import replace
from typing import Any

import torch

from jitgemm.bench import autotuned, graphs, programs
from jitgemm.bench.cublaslt import Refusal
from jitgemm.bench.fused_peers import plain_call, unfused_peers
from jitgemm.bench.peers import Call, Tensors, peers_of, why_missing
from jitgemm.bench.report import Times
from jitgemm.bench.suites import Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.epilogue_operands import slot_names
from jitgemm.dispatch.forms import CONV2D, GEMM, GROUPED
from jitgemm.errors import ArgumentError, DriverError, Error
from jitgemm.gpu import driver
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import NAMED_EXTRAS, Operands
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.testing import timing
from jitgemm.testing.operands import RandomOperands

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 128  # of every group

# Peers may round partial sums to the result's dtype, or use Winograd's method.
_PEER_SLACK = 2**-5

# One shape's speed-up is noisy. Below the first of these, it is raced again for this many times the rounds.
_SUSPECT, _LONGER = 0.98, 3


class Race:
    """A case's operands, as tensors for each copy of the rotated one. The device's context must be current."""

    def __init__(self, case: Case, problem: Problem, device: int) -> None:
        self._case, self._problem, layer = case, problem, case.convolution
        self._target = driver.device(device).target
        sample = (case.groups, _SAMPLED_ROWS, _SAMPLED_COLUMNS)
        self._operands = RandomOperands(problem, device, sample, case.vector, case.alignment, rotates_a=bool(layer))
        memories = {name: torch.from_dlpack(array.memory) for name, array in self._operands.arrays.items()}
        self.copies = [
            Operands(**{name: self._tensor(name, memory, copy) for name, memory in memories.items()})
            for copy in range(self._operands.copies)
        ]

    def ours(self, options: Options) -> Call:
        case, layer = self._case, self._case.convolution
        form = CONV2D if layer else GROUPED if case.grouping else GEMM
        known = vars(options) | case._asdict() | {"tf32": self._problem.tf32, "weight_layout": "krsc"}
        known = {name: value for name, value in known.items() if name in form.keywords} | (layer.steps if layer else {})

        names = slot_names(case.activation)

        def call(x: Tensors) -> None:
            extras = {name: getattr(x, name) for name in NAMED_EXTRAS}
            operands = {name: array for slot, name in names.items() if (array := getattr(x, slot)) is not None}
            out = (x.out, x.scale_out) if case.quantize_out else x.out
            execute(form, x.a, x.b, out, known | extras | {"operands": operands or None})

        return call

    def fault_in(self, call: Call, slack: float = 0) -> str | None:
        """A sample of the result is compared, and the rest must at least have been written."""
        out, scales = self.copies[0].out, self.copies[0].scale_out

        def into_out(*_: int) -> None:
            if (result := call(self.copies[0])) is not None:
                out.copy_(result if scales is None else result[0])
                if scales is not None:
                    scales.copy_(result[1])

        fault, matrices = self._operands.fault_in(into_out, slack), out.view(-1, self._problem.m, out.shape[-1])
        has_nan = any(matrices[group % len(matrices), rows].isnan().any() for group, rows, _ in self._operands.parts)
        return fault or ("its result is wrong: some of it is NaN, or was not written" if has_nan else None)

    def peers(self) -> tuple[dict[str, list[Call]], dict[str, str]]:
        """Those that give the right result, and for each of the others, why it is missing."""
        case = self._case
        peers, missing = unfused_peers(case) if case.is_fused else peers_of(case, self._problem, self.copies[0]), {}
        if autotuned.serves(case, self._problem):
            try:
                peers[autotuned.NAME] = [autotuned.fastest(case, self._problem, self.copies, self._target)]
            except (Refusal, OSError) as refusal:  # the second, if torch has not loaded the library
                missing[autotuned.NAME] = why_missing(refusal)
        for name, calls in peers.items():
            try:
                fault = next(filter(None, (self.fault_in(call, _PEER_SLACK) for call in calls)), None)
            except Exception as refusal:
                fault = why_missing(refusal)
            if fault:
                missing[name] = fault
        return {name: calls for name, calls in peers.items() if name not in missing}, missing

    def _tensor(self, name: str, memory: Any, copy: int) -> Any:
        array, layer = self._operands.arrays[name], self._case.convolution
        start = self._operands.address_of(name, copy) - array.addresses[0]
        tensor = memory[start:].view(getattr(torch, DTYPES[array.dtype].long_name))
        rank = len(self._problem.shape_of(name)) if self._case.grouping else 2
        rank -= bool((kind := self._problem.slots.get(name)) and "m" not in kind.axes)
        if layer:
            shape = {"a": layer.x, "b": layer.weight, "out": layer.out_shape}[name]
            return tensor[: torch.Size(shape).numel()].view(shape)
        return tensor.as_strided(array.shape[-rank:], array.strides[-rank:])


def against_peers(case: Case, problem: Problem, options: Options, rounds: int, device: driver.Device) -> Times:
    shape = f"{problem.m}x{problem.n}x{problem.k}"
    if problem.dtype == "int8" and (problem.m <= 16 or problem.n % 8 or problem.k % 8):
        raise ArgumentError(
            f"the int8 peer, torch._int_mm, needs M above 16, and N and K that are multiples of 8, not {shape}"
        )
    rough_us = graphs.rough_us(problem, device.target, options.expected_m)
    with driver.on_device(device.ordinal):
        try:
            race = Race(case, problem, device.ordinal)
        except DriverError as error:
            raise Error(f"{shape} does not fit in the GPU's free memory: {error}") from None
        # Without batch_invariant, the two are one.
        ours = [race.ours(each) for each in dict.fromkeys((options, replace(options, batch_invariant=False)))]
        if fault := next(filter(None, map(race.fault_in, ours)), None):
            raise Error(f"jitgemm failed on {case.suite} {shape} in {problem.dtype}: {fault}; please report this")
        try:
            peers, missing = race.peers()
            plain = [plain_call(case, race.copies[0])] if case.is_fused else []
            contenders = [*(call for calls in peers.values() for call in calls), *ours, *plain]
            captured = graphs.Graphs({call: graphs.Rotation(call, race.copies, rough_us) for call in contenders})
        except torch.cuda.OutOfMemoryError:
            raise Error(f"{shape} does not fit in the GPU's free memory") from None

        def timed(rounds: int) -> Times:
            times = timing.medians(*captured.turns(rounds, programs.holding(case.held_sms)))
            fastest = {name: min(times[call] for call in calls) for name, calls in peers.items()}
            others = (times[calls[0]] if calls else None for calls in (ours[1:], plain))
            return Times(times[ours[0]], fastest, missing, *others)

        first = timed(rounds)
        if case.is_raced_again and first.speedup and first.speedup < _SUSPECT:
            return timed(_LONGER * rounds)._replace(first_speedup=first.speedup)
        return first
