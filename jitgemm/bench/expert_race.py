"""The races of whole expert layers. docs/performance.md describes the routing."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from jitgemm.bench import graphs
from jitgemm.bench.expert_peers import Contender, Weights, fused_experts, marlin
from jitgemm.bench.fused_peers import IN_TORCH
from jitgemm.bench.peers import why_missing
from jitgemm.bench.report import Times
from jitgemm.bench.suites import Case
from jitgemm.dispatch.experts import KEYWORDS, layer_result
from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.errors import Error
from jitgemm.gpu import driver
from jitgemm.packing.weight import pack
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.options import Options
from jitgemm.testing import timing

# Few tokens choose few experts, so it takes this much for a call's weights to be seldom in the L2 already.
_ROTATED_BYTES = 1 << 30
_LEAST_ROUTINGS = 8

_CHECKED_TOKENS = 16
# Of a token's norm, against the bf16 layer, by a weight's bits. One wrong route in eight costs about 0.5.
_TOLERANCES = {16: 0.02, 12: 0.02, 8: 0.1, 4: 0.3}

_BYTES_PER_US, _FLOPS_PER_US, _LAUNCHES_US = 3e6, 6e8, 8  # roughly


def results(options: Mapping[Case, Options], rounds: int, device: driver.Device) -> Iterator[dict[Case, Times | str]]:
    """One layer's weights are held at a time."""
    for _, cases in itertools.groupby(options, lambda case: (case.suite, case.name)):
        first, *others = cases
        race = ExpertRace(first, device)
        yield from ({case: race.times(case, options[case], rounds)} for case in (first, *others))
        del race
        torch.cuda.empty_cache()


class ExpertRace:
    def __init__(self, case: Case, device: driver.Device) -> None:
        self._random = torch.Generator("cuda").manual_seed(0)
        experts, width, layer = case.groups, case.n // 2, case.problem()
        shapes = {"gate_up": (experts, case.n, case.k), "down": (experts, case.k, width)}
        self._weights = {name: self._normal(*shape).mul_(shape[2] ** -0.5) for name, shape in shapes.items()}
        if case.has_biases:
            self._weights |= {f"{name}_bias": self._normal(*shape[:2]) / 4 for name, shape in shapes.items()}
        self._bits = layer.blocks.known.bits if layer.blocks else 8 if case.quantize_a else 16
        self._expert_bytes = 3 * width * case.k * self._bits // 8
        count = ceil_div(_ROTATED_BYTES, experts * self._expert_bytes)
        self.ours = [_ours(case, self._weights) for _ in range(count)]
        self._name, peer = ("Marlin", marlin) if self._bits == 4 else ("fused_experts", fused_experts)
        self._peer: Contender | None = None
        self._missing: dict[str, str] = {}
        try:
            self._peer = peer(case, self._weights, device.target.sm_count)
            self._theirs = [self._peer.copy() for _ in range(count)]
        except Exception as refusal:
            self._peer, self._missing = None, {self._name: why_missing(refusal)}

    def times(self, case: Case, options: Options, rounds: int) -> Times | str:
        """Or what was wrong with jitgemm's result."""
        x, (routings, us) = self._normal(case.m, case.k), self.routings(case)
        # Without batch_invariant, the two are one.
        ours = dict.fromkeys((options, replace(options, batch_invariant=False)))
        calls: dict[Any, Any] = {each: functools.partial(self.call, each, x) for each in ours}
        expected, missing = self._expected(case, x, *routings[0][1:]), dict(self._missing)
        try:
            for call in calls.values():
                self._check(call(routings[0]), expected)
        except Error as fault:
            return str(fault)
        if peer := self._peer:
            padded = torch.nn.functional.pad(x, (0, peer.hidden - case.k))
            calls[self._name] = lambda routing: peer.call(self._theirs[routing[0]], padded, *routing[1:])
            try:
                self._check(calls[self._name](routings[0])[:, : case.k], expected)
            except Exception as refusal:
                missing[self._name] = why_missing(refusal)
                del calls[self._name]
        times = graphs.times_of({name: graphs.Rotation(call, routings, us) for name, call in calls.items()}, rounds)
        first, *default = map(times.pop, ours)
        return Times(first, times, missing, *default)

    def call(self, options: Options, x: Any, routing: tuple[int, Any, Any]) -> Any:
        (arrays, keywords), (_, ids, factors) = self.ours[routing[0]], routing
        given = {"x": x, **arrays, "expert_ids": ids, "expert_weights": factors, "out": None}
        return layer_result(given, keywords | {name: each for name, each in vars(options).items() if name in KEYWORDS})

    def routings(self, case: Case) -> tuple[list[tuple[int, Any, Any]], float]:
        """Each is a copy of the weights, the ids and the router's weights. With them comes a call's rough time."""
        routes = case.m * case.top_k
        size = self._expert_bytes * min(routes, case.groups)
        ranks = torch.arange(1, case.groups + 1, device="cuda").float()
        found = []
        for index in range(max(_LEAST_ROUTINGS, timing.copies_of(size))):
            odds = (ranks ** -float(case.is_skewed))[torch.randperm(case.groups, generator=self._random, device="cuda")]
            ids = torch.multinomial(odds.expand(case.m, -1), case.top_k, generator=self._random).int()
            found.append((index % len(self.ours), ids, (self._normal(*ids.shape).float() / 4).softmax(1)))
        return found, _LAUNCHES_US + max(size / _BYTES_PER_US, case.flops / _FLOPS_PER_US)

    def _expected(self, case: Case, x: Any, ids: Any, factors: Any) -> Any:
        """For the last few tokens."""
        x, ids, factors = (each[-_CHECKED_TOKENS:] for each in (x.float(), ids, factors))
        gate, result = IN_TORCH["SwiGLU" if case.activation == "swiglu" else "clamped SwiGLU"], torch.zeros_like(x)
        for expert in ids.unique().tolist():
            own = {name: each[expert].float() for name, each in self._weights.items()}
            hidden = gate(torch.nn.functional.linear(x, own["gate_up"], own.get("gate_up_bias")))
            share = (factors * (ids == expert)).sum(1, keepdim=True)
            result += share * torch.nn.functional.linear(hidden, own["down"], own.get("down_bias"))
        return result

    def _check(self, result: Any, expected: Any) -> None:
        error = float(((result[-len(expected) :] - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= _TOLERANCES[self._bits] or result.isnan().any():
            raise Error(f"its result is wrong, by {error:.2g} of a token's norm")

    def _normal(self, *shape: int) -> Any:
        return torch.randn(shape, generator=self._random, device="cuda", dtype=torch.bfloat16)


def _ours(case: Case, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    """A copy of the two weights, and the keywords that go with it."""
    keywords = {"activation": case.activation, "scaling": case.scaling, **weights}
    arrays = {name: keywords.pop(name) for name in ("gate_up", "down")}
    for name, weight in arrays.items():
        if case.quantize_a:
            arrays[name], keywords[f"{name}_scale"] = quantized(weight, Recipe("block", weight=True))
        else:
            arrays[name] = pack(weight, case.b_format) if case.b_format else weight.clone()
    return arrays, keywords
