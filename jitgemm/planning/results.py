"""The stored tuning results, as this process first found them. Beside this, only `verdict` reads the disk."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm import process
from jitgemm.errors import ArgumentError, Error
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder, cache_roots
from jitgemm.jit.cache.kinds import TUNED, VERDICTS
from jitgemm.kernels.arguments import Sizes
from jitgemm.process import warn_once
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import CONFIG_FIELDS, config_of, request_for_call, request_from, written
from jitgemm.spec.target import Target, named


class Result(NamedTuple):
    """The config that won a race for one kind of call."""

    problem: Problem
    options: Options
    config: Config
    us: float
    untuned_us: float
    tuned_at: float  # Unix time. Of two results for the same call, the later holds.

    def content(self) -> dict[str, Any]:
        call = written(request_for_call(self.problem, self.options))
        return {"call": call, "config": chosen_fields(self.config), **{name: getattr(self, name) for name in _NUMBERS}}


_NUMBERS = ("us", "untuned_us", "tuned_at")
_LARGEST = 1e11  # as a Unix time, within what a date can hold


class Stored(NamedTuple):
    root: Path
    name: str
    result: Result

    @property
    def card(self) -> str:
        return self.name.split("/")[1].partition(".")[0]


class Results(tuple[Result, ...]):
    """Hashed by identity, since planning looks them up for every new shape."""

    __slots__ = ()
    __hash__ = object.__hash__


def results_for(target: Target, sizes: Sizes) -> Results:
    """For kernels that compile these sizes in, oldest first. A target that names no card has none."""
    return results_on(gpu_name(target), sizes) if target.card and target.tuned else Results()


def stored(gpu: str | None = None, sizes: Sizes | None = None) -> Iterator[Stored]:
    """Reads every layer afresh. What cannot be used costs a warning."""
    for folder in map(Folder, cache_roots()):
        try:
            gpus = [each for each in TUNED.gpus_in(folder) if gpu in (None, each, _current_name(each))]
            names = [name for name in TUNED.names_in(folder, gpus) if not sizes or f"/{sizes_name(sizes)}-" in name]
        except OSError as error:
            warn_once(f"cannot read the tuning results in {folder.root}: {error.strerror}")
            continue
        for name in names:
            try:
                yield Stored(folder.root, name, _result_of(TUNED.decode(name, folder.read(name))))
            except FileNotFoundError:
                continue  # a tuner has just replaced it
            except (OSError, DamagedEntry, Error) as error:
                warn_once(f"ignoring the tuning result {folder.root / name}: {getattr(error, 'strerror', error)}")


def variants_of(target: Target) -> list[Target]:
    """The target and, if it names no card, each tuned or self-tested card that it stands for."""
    if target.card:
        return [target]
    cards = set()
    for root in cache_roots():
        try:
            gpus = TUNED.gpus_in(Folder(root)) + VERDICTS.gpus_in(Folder(root))
            cards |= {(gpu.partition(".")[0], gpu) for gpu in gpus}
        except OSError as error:
            warn_once(f"cannot read the tuning results in {root}: {error.strerror}")
    variants = ((replace(target, card=card), gpu) for card, gpu in sorted(cards))
    return [target, *(variant for variant, gpu in variants if gpu_name(variant) == gpu)]


def gpu_name(target: Target) -> str:
    """A slice of a GPU has the card's name and fewer SMs, so both count."""
    return f"{target.card}.{target.arch}-{target.sm_count}"


def _current_name(gpu: str) -> str:
    """A card that is now a target may have been stored under the driver's longer name for it."""
    card, _, target = gpu.partition(".")
    arch, _, sm_count = target.partition("-")
    return gpu_name(named(Target(arch, int(sm_count)), card))


def sizes_name(sizes: Sizes) -> str:
    return "x".join(letter if size is None else str(size) for letter, size in sizes._asdict().items())


@process.once
def results_on(gpu: str, sizes: Sizes) -> Results:
    found = sorted(stored(gpu, sizes), key=lambda each: (each.result.tuned_at, each.name))
    return Results(each.result for each in found)


def _result_of(content: dict[str, Any]) -> Result:
    call, config, numbers = content.get("call"), content.get("config"), [content.get(name, 0) for name in _NUMBERS]
    if not isinstance(call, dict) or not isinstance(config, dict):
        raise ArgumentError("it needs a call and a config")
    if not all(isinstance(number, int | float) and 0 < number < _LARGEST for number in numbers):
        raise ArgumentError(f"{', '.join(_NUMBERS)} must be positive numbers")
    checks.names(config, CONFIG_FIELDS)
    request = request_from(call)
    return Result(request.problem, request.options, config_of(config), *numbers)
