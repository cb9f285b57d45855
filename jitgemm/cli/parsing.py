"""Flags that describe problems, shared by the commands. Each field of `Problem`, `Options` and `Config` has one."""

import argparse
from collections.abc import Iterable
from typing import Any

from jitgemm.inputs.command import flag_of
from jitgemm.inputs.convolutions import STEPS, Flattened, flattened
from jitgemm.inputs.request import (
    CONFIG_FIELDS,
    FIELDS,
    OPTION_FIELDS,
    PROBLEM_FIELDS,
    Request,
    config_of,
    options_of,
    request_of,
)
from jitgemm.inputs.shapes import parse_shape
from jitgemm.inputs.sources import requests_from
from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import KERNELS, Config
from jitgemm.spec.errors import ArgumentError, DriverError
from jitgemm.spec.options import Options
from jitgemm.spec.problem import ACTIVATIONS, GROUPINGS, LAYOUTS, SCALINGS, Problem
from jitgemm.spec.target import CARDS, Target, parse_target

# What a flag needs beyond its field's name and type.
_DETAILS: dict[str, dict[str, Any]] = {
    "dtype": {"help": "bf16 (default), fp16, fp32, fp64, int8, e4m3 or e5m2"},
    "b_dtype": {"help": "e4m3 or e5m2, where b is the other kind of FP8"},
    "out_dtype": {"help": "bf16, fp16, fp32, fp64 or int32 (default: --dtype; int32 for int8; bf16 for FP8)"},
    "batch": {"help": "matrices in a batch, or with --grouping, groups (default: 1)"},
    "scaling": {"choices": SCALINGS},
    "fast_accumulation": {"help": "leave FP8 sums in the tensor cores' own precision"},
    "grouping": {"choices": GROUPINGS},
    "expected_m": {"help": "rows in a typical group; warming covers every value"},
    "tf32": {"help": "let fp32 inputs be rounded to tf32"},
    "bias_dtype": {"help": "add a bias of this dtype"},
    "c_dtype": {"help": "add a c of this dtype"},
    "activation": {"choices": ACTIVATIONS},
    "dynamic": {"help": "the dimensions that stay arguments (default: m; k with --grouping k)"},
    "kernel": {"choices": KERNELS},
    "max_utilization": {"metavar": "PERCENT", "help": "cap on tcgen05's use of the tensor cores"},
    "cluster": {"metavar": "MxN"},
    "window": {"metavar": "HxW", "help": "a convolution's filter; --conv sets it"},
    "image": {"metavar": "HxW", "help": "a convolution's input; --conv sets it"},
    **{name: {"metavar": "HxW", "help": "of a convolution; one number stands for both"} for name in STEPS},
    **{name: {"metavar": "MxNxK"} for name in ("tile", "warp_tile", "instruction")},
    **{
        name: {"choices": LAYOUTS, "help": f"(default: {FIELDS[name].default})"}
        for name in ("layout_a", "layout_b", "layout_out")
    },
    **{
        name: {"metavar": "BYTES", "help": "16 if padded (default: as if packed)"}
        for name in ("align_a", "align_b", "align_out")
    },
}


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """All that describes many calls."""
    inputs = parser.add_argument_group("inputs", "name at least one; all but --max-tokens are repeatable")
    for flag, metavar, text in (
        ("--shape", "MxNxK", "M may be a range, as in 1-16384x4096x4096, or all, as in allx4096x4096"),
        ("--model", "PATH", "a Hugging Face config.json, or the folder that holds it"),
        ("--manifest", "PATH", "a TOML manifest, a recording, or the name of a shipped manifest"),
    ):
        inputs.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    add_convolution_flag(inputs, "a convolution; an input of all stands for every batch and size of image")
    inputs.add_argument("--tp", action="append", type=int, help="the models' tensor-parallel size (default: 1)")
    inputs.add_argument("--ep", action="append", type=int, help="the models' expert-parallel size (default: 1)")
    inputs.add_argument("--max-tokens", type=int, metavar="M", help="narrow every M to those up to this")
    _add_call_flags(parser, "cover this cap alone (default: any)")


def requests_named(arguments: argparse.Namespace) -> list[Request]:
    files = [*arguments.model, *arguments.manifest]
    if not (arguments.shape or arguments.conv or files):
        raise ArgumentError("name some problems with --shape, --conv, --model or --manifest")
    sources = [*map(parse_shape, arguments.shape), *_convolutions(arguments), *files]
    # The steps describe each --conv, and not the inputs beside it.
    fields = {name: value for name, value in _given(arguments).items() if not (arguments.conv and name in STEPS)}
    return requests_from(sources, fields, tp=arguments.tp, ep=arguments.ep, max_tokens=arguments.max_tokens)


def add_one_problem_flags(parser: argparse.ArgumentParser) -> None:
    """All that describes a single call."""
    problem = parser.add_mutually_exclusive_group(required=True)
    problem.add_argument("--shape", action="append", metavar="MxNxK")
    add_convolution_flag(problem, "a convolution, as in 1x540x960x16 16x3x3x16")
    _add_call_flags(parser, "the most SMs to use (default: all)")


def add_convolution_flag(parser: Any, text: str, with_steps: bool = False) -> None:
    parser.add_argument("--conv", action="append", default=[], nargs=2, metavar=("NxHxWxC", "KxRxSxC"), help=text)
    for name in STEPS if with_steps else ():
        parser.add_argument(flag_of(name), **_DETAILS[name])


def one_problem_from(arguments: argparse.Namespace) -> Problem:
    if convolutions := _convolutions(arguments):
        if len(convolutions) > 1 or len(convolutions[0].shape.ms) > 1:
            raise ArgumentError("this command takes one --conv, with one size of input")
        return request_of(convolutions[0].shape, {**_given(arguments), **convolutions[0].fields}).problem
    shape, *others = map(parse_shape, arguments.shape)
    if others or len(shape.ms) > 1:
        raise ArgumentError(f"this command takes one --shape with one M, not {' and '.join(arguments.shape)}")
    return request_of(shape, _given(arguments)).problem


def options_from(arguments: argparse.Namespace) -> Options:
    return options_of(_given(arguments))


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser, "config", "as jitgemm.Config; the planner fills in the rest", CONFIG_FIELDS)


def config_from(arguments: argparse.Namespace) -> Config:
    return config_of({name: getattr(arguments, name) for name in CONFIG_FIELDS})


def target_from(arguments: argparse.Namespace) -> Target:
    if arguments.target is not None:
        return parse_target(arguments.target)
    try:
        return driver.device(0).target
    except DriverError:
        raise ArgumentError("there is no GPU here to take the target from; name one, as in --target h100") from None


def _add_call_flags(parser: argparse.ArgumentParser, sm_count_help: str) -> None:
    parser.add_argument("--target", help=f"{', '.join(CARDS)}, or like sm_90a:114 (default: the GPU present)")
    parser.add_argument("--sm-count", type=int, help=sm_count_help)
    _add_fields(parser, "problem", "as jitgemm.Problem", PROBLEM_FIELDS)
    _add_fields(parser, "options", "as jitgemm.gemm", (name for name in OPTION_FIELDS if name != "sm_count"))
    add_config_flags(parser)


def _add_fields(parser: argparse.ArgumentParser, title: str, description: str, names: Iterable[str]) -> None:
    """Every default is None, so that a flag that was left out can be told from one that was given."""
    group = parser.add_argument_group(title, description)
    for name in names:
        field, details = FIELDS[name], _DETAILS.get(name, {})
        if field.type in (bool, bool | None):
            action = "store_true" if field.default is False else argparse.BooleanOptionalAction
            group.add_argument(flag_of(name), action=action, default=None, **details)
        else:
            group.add_argument(flag_of(name), type=int if field.type in (int, int | None) else str, **details)


def _convolutions(arguments: argparse.Namespace) -> list[Flattened]:
    if arguments.conv and (arguments.window or arguments.image):
        raise ArgumentError("--conv sets --window and --image, which are for --shape; leave them out")
    return [flattened(x, weight, _given(arguments)) for x, weight in arguments.conv]


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.batch is not None:
        checks.integer("--batch", arguments.batch, 1)
    return {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
