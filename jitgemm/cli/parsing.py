"""Flags that describe problems, shared by the commands."""

import argparse
import dataclasses
import re
from typing import NamedTuple

from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import KERNELS, Config
from jitgemm.spec.errors import ArgumentError, DriverError
from jitgemm.spec.options import Options
from jitgemm.spec.problem import ACTIVATIONS, LAYOUTS, MAX_EXTENT, Problem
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


def add_problem_flags(parser: argparse.ArgumentParser) -> None:
    problem = parser.add_argument_group("problem", "as jitgemm.Problem")
    problem.add_argument("--dtype", default="bf16", help="bf16 (default), fp16, fp32, fp64 or int8")
    problem.add_argument("--out-dtype", help="bf16, fp16, fp32, fp64 or int32 (default: --dtype; int32 for int8)")
    problem.add_argument("--tf32", action="store_true", help="let fp32 inputs be rounded to tf32")
    problem.add_argument("--bias-dtype", help="add a bias of this dtype")
    problem.add_argument("--c-dtype", help="add a c of this dtype")
    problem.add_argument("--activation", choices=ACTIVATIONS)
    problem.add_argument("--batch", type=int, default=1)
    for name, default in (("a", "row"), ("b", "col"), ("out", "row")):
        problem.add_argument(f"--layout-{name}", choices=LAYOUTS, default=default, help=f"(default: {default})")
        problem.add_argument(f"--align-{name}", type=int, metavar="BYTES", help="16 if padded (default: as if packed)")
    problem.add_argument("--dynamic", default="m", help="the dimensions that stay arguments (default: m)")
    problem.add_argument("--batch-invariant", action="store_true")


def problem_from(arguments: argparse.Namespace, shape: Shape) -> Problem:
    """At the first M of the shape's range."""
    traits = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Problem) if field.kw_only}
    traits["batch"] = checks.integer("--batch", arguments.batch, 1)
    return Problem(shape.first_m, shape.n, shape.k, arguments.dtype, **traits)


def options_from(arguments: argparse.Namespace) -> Options:
    return Options(
        sm_count=arguments.sm_count,
        config=config_from(arguments),
        batch_invariant=arguments.batch_invariant,
        dynamic=arguments.dynamic,
    )


def add_one_problem_flags(parser: argparse.ArgumentParser) -> None:
    """All that describes a single call."""
    parser.add_argument("--shape", action="append", required=True, metavar="MxNxK")
    add_target_flag(parser)
    parser.add_argument("--sm-count", type=int, help="the most SMs to use (default: all)")
    add_problem_flags(parser)
    add_config_flags(parser)


def one_problem_from(arguments: argparse.Namespace) -> Problem:
    shape, *others = map(parse_shape, arguments.shape)
    if others or shape.first_m != shape.last_m:
        raise ArgumentError(f"this command takes one --shape with one M, not {' and '.join(arguments.shape)}")
    return problem_from(arguments, shape)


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
