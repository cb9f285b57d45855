"""Flags that describe problems, shared by the commands."""

import argparse
import dataclasses
import re
from typing import NamedTuple

from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import KERNELS, Config
from jitgemm.spec.errors import ArgumentError, DriverError
from jitgemm.spec.problem import MAX_EXTENT
from jitgemm.spec.target import CARDS, Target, parse_target

_NUMBER = r"\s*([0-9]{1,18})\s*"
_TIMES = "[xX\N{MULTIPLICATION SIGN}]"


class Shape(NamedTuple):
    first_m: int
    last_m: int
    n: int
    k: int


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(f"{_NUMBER}(?:-{_NUMBER})?{_TIMES}{_NUMBER}{_TIMES}{_NUMBER}", text)
    if not match:
        raise ArgumentError(f"--shape must be MxNxK, such as 16x4096x4096 or 1-16384x4096x4096, not {text!r}")
    numbers = (match[1], match[2] or match[1], match[3], match[4])
    shape = Shape(
        *(checks.integer(f"{x} in --shape", int(n), 1, MAX_EXTENT) for x, n in zip("MMNK", numbers, strict=True))
    )
    if shape.first_m > shape.last_m:
        raise ArgumentError(f"the range of M in --shape {text} runs backwards")
    return shape


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("config", "as jitgemm.Config; the planner fills in the rest")
    group.add_argument("--kernel", choices=KERNELS)
    group.add_argument("--tile", type=_extents, metavar="MxNxK")
    group.add_argument("--warp-tile", type=_extents, metavar="MxNxK")
    group.add_argument("--instruction", type=_extents, metavar="MxNxK")
    group.add_argument("--stages", type=int)
    group.add_argument("--cluster", type=_extents, metavar="MxN")
    group.add_argument("--split-k", type=int)
    group.add_argument("--stream-k", action=argparse.BooleanOptionalAction)
    group.add_argument("--swizzle", type=int)
    group.add_argument("--swap-ab", action=argparse.BooleanOptionalAction)


def config_from(arguments: argparse.Namespace) -> Config:
    return Config(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Config)})


def add_target_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"{', '.join(CARDS)}, or like sm_90a:114 (default: the GPU present)")


def target_from(arguments: argparse.Namespace) -> Target:
    if arguments.target is not None:
        return parse_target(arguments.target)
    try:
        return driver.device(0).target
    except DriverError:
        raise ArgumentError("there is no GPU here to take the target from; name one, as in --target h100") from None


def _extents(text: str) -> tuple[int, ...]:
    if not re.fullmatch(f"{_NUMBER}(?:{_TIMES}{_NUMBER})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not whole numbers joined by x")
    return tuple(int(part) for part in re.split(_TIMES, text))
