"""The races of packed weights. For a weight and an M, every format and every peer takes part in the same one."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from jitgemm.bench import graphs
from jitgemm.bench.packed_peers import QUANTISED_PEERS, Contender, Way, cublas
from jitgemm.bench.peers import why_missing
from jitgemm.bench.quantised import quantised
from jitgemm.bench.report import Times
from jitgemm.bench.suites import PACKED_PEERS, Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import LINEAR
from jitgemm.errors import DriverError, Error
from jitgemm.gpu import driver
from jitgemm.packing.weight import pack
from jitgemm.spec.options import Options
from jitgemm.testing import timing

# A peer's name or jitgemm's options, and the format that it holds.
Key = tuple[str | Options, str | None]

# Of the largest result. Peers may round partial sums to bf16.
_TOLERANCE, _PEER_TOLERANCE = 2**-6, 2**-5
_MOST_ROUNDING = 0.2  # of a packed weight's norm; 4 bits lose about 0.12

_WEIGHT_DEVIATION = 0.02


class PackedRace:
    """One weight, and the cases that multiply by it. The device's context must be current."""

    def __init__(self, options: Mapping[Case, Options], device: driver.Device, place: str = "cuda") -> None:
        """Lays out the peers' weights, one copy of each, since Humming cannot compile before it has seen its own."""
        self._options, self._device, first = options, device, next(iter(options))
        self._random = torch.Generator(place).manual_seed(0)
        self._weight = self._normal(first.n, first.k) * _WEIGHT_DEVIATION
        self._contenders: dict[Key, Contender] = {}
        self._faults: dict[Key, str] = {}
        codes = functools.cache(functools.partial(quantised, self._weight))
        for key in dict.fromkeys(key for case in options for key in _peers(case).values()):
            with _noting(self._faults, key):
                self._contenders[key] = (
                    QUANTISED_PEERS[str(key[0])](codes(key[1]), device.target.sm_count)
                    if key[1]
                    else cublas(self._weight)
                )

    def compiles(self) -> list[functools.partial[None]]:
        """The peers' compiling, in parts that may run in any thread."""
        wanted = {(key, case.m) for case in self._options for key in _peers(case).values() if key in self._contenders}
        return [functools.partial(self._compile, *each) for each in wanted]

    def results(self, rounds: int) -> Iterator[dict[Case, Times | str]]:
        """For one M after another: each case's times, or what was wrong with jitgemm's result."""
        for ours in dict.fromkeys(key for case in self._options for key in self._ours(case)):
            with _noting(self._faults, ours):
                self._contenders[ours] = _packed(self._weight, *ours)
        # jitgemm's contenders differ only in their options, so those of one format share their copies.
        copies: dict[Any, list[Any]] = {}
        for key, contender in self._contenders.items():
            if _owner(key) not in copies:
                copies[_owner(key)] = [contender.copy() for _ in range(timing.copies_of(contender.nbytes))]
        for m in dict.fromkeys(case.m for case in self._options):
            cases = [case for case in self._options if case.m == m]
            times, faults = self._race(cases, copies, rounds)
            yield {case: self._outcome(case, times, faults) for case in cases}
        del copies
        torch.cuda.empty_cache()  # or the pools of finished graphs would add up

    def _race(
        self, cases: list[Case], copies: dict[Any, list[Any]], rounds: int
    ) -> tuple[dict[Key, float], dict[Key, str]]:
        """Each contender's fastest way, and why any other did not race."""
        plain, faults = cases[0]._replace(b_format=None).problem(), dict(self._faults)
        x, out = self._normal(plain.m, plain.k), self._weight.new_empty(plain.m, plain.n)
        keys = dict.fromkeys(key for case in cases for key in (*_peers(case).values(), *self._ours(case)))
        rotations: dict[tuple[Key, Way], graphs.Rotation] = {}
        for key in (key for key in keys if key in self._contenders):
            with _noting(faults, key):
                contender, own = self._contenders[key], copies[_owner(key)]
                ways, exact = contender.ways(plain.m), x.float() @ contender.values.float().T
                for way in ways:
                    _check(way, x, out, own[-1], exact, _PEER_TOLERANCE if isinstance(key[0], str) else _TOLERANCE)
                share = contender.nbytes / self._weight.nbytes
                us = graphs.rough_us(plain, self._device.target, share_of_bytes=share)
                rotations |= {(key, way): graphs.Rotation(functools.partial(way, x, out), own, us) for way in ways}
        fastest: dict[Key, float] = {}
        for (key, _), us in graphs.times_of(rotations, rounds).items():
            fastest[key] = min(us, fastest.get(key, us))
        return fastest, faults

    def _outcome(self, case: Case, times: dict[Key, float], faults: dict[Key, str]) -> Times | str:
        ours, peers = self._ours(case), _peers(case).items()
        return next((faults[key] for key in ours if key in faults), None) or Times(
            times[ours[0]],
            {name: times[key] for name, key in peers if key in times},
            {name: faults[key] for name, key in peers if key in faults},
            times[ours[1]] if ours[1:] else None,
        )

    def _ours(self, case: Case) -> list[tuple[Options, Any]]:
        """Without batch_invariant, the two are one."""
        options = self._options[case]
        return [(each, case.b_format) for each in dict.fromkeys((options, replace(options, batch_invariant=False)))]

    def _compile(self, key: Key, m: int) -> None:
        with driver.on_device(self._device.ordinal), contextlib.suppress(Exception):  # the race reports a refusal
            self._contenders[key].ways(m)

    def _normal(self, *shape: int) -> Any:
        return torch.randn(shape, generator=self._random, device=self._random.device, dtype=torch.bfloat16)


def _peers(case: Case) -> dict[str, Key]:
    return {name: (name, case.b_format if name in QUANTISED_PEERS else None) for name in PACKED_PEERS[case.suite]}


def _owner(key: Key) -> Any:
    return key if isinstance(key[0], str) else key[1]


def _packed(weight: Any, options: Options, format: str) -> Contender:
    copy = functools.partial(pack, weight, format)
    packed = copy()
    values = packed.unpack().bfloat16()
    if not (values - weight).float().norm() <= _MOST_ROUNDING * weight.float().norm():
        raise Error("its packed weight is far from the plain one")
    keywords = {name: value for name, value in vars(options).items() if name in LINEAR.keywords}
    ways: list[Way] = [lambda x, out, copy: execute(LINEAR, x, copy, out, dict(keywords))]
    return Contender(values, packed.nbytes, copy, lambda m: ways)


def _check(way: Way, x: Any, out: Any, copy: Any, exact: Any, tolerance: float) -> None:
    result = way(x, out.fill_(torch.nan), copy)
    error = float(((out if result is None else result) - exact).abs().max() / exact.abs().max())
    if not error <= tolerance:  # nor is NaN
        raise Error(f"its result is wrong, by {error:.2g} of the largest element")


@contextlib.contextmanager
def _noting(faults: dict[Key, str], key: Key) -> Iterator[None]:
    """One contender's failure should not cost the others their race."""
    try:
        yield
    except Exception as refusal:
        faults[key] = why_missing(refusal)
        try:
            driver.call("cuCtxSynchronize")
        except DriverError as error:  # after a kernel's fault, nothing more can run
            name = key[0] if isinstance(key[0], str) else "jitgemm"
            raise Error(f"{name} faulted on {key[1] or 'a plain weight'}: {error}") from refusal
