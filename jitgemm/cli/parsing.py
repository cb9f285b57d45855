"""Flags that describe problems, shared by the commands. Each field of `Problem`, `Options` and `Config` has one."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.process import warn_once
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import (
    CONFIG_FIELDS,
    FIELDS,
    OPTION_FIELDS,
    PROBLEM_FIELDS,
    Request,
    config_of,
    flag_of,
    options_of,
    request_of,
)
from jitgemm.spec.shapes import parse_shape
from jitgemm.spec.target import CARDS, Target
from jitgemm.spec.window import STEPS
from jitgemm.workloads.convolutions import Flattened, flattened
from jitgemm.workloads.scope import ENGINES
from jitgemm.workloads.sources import requests_from


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """All that describes many calls."""
    inputs = parser.add_argument_group("inputs", "name at least one; inputs and sizes are repeatable")
    for flag, metavar, text in (
        ("--shape", "MxNxK", "M may be a range, as in 1-16384x4096x4096, or all, as in allx4096x4096"),
        ("--model", "PATH", "a Hugging Face config.json, or the folder that holds it"),
        ("--manifest", "PATH", "a TOML manifest, a recording, or the name of a shipped manifest"),
    ):
        inputs.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    add_convolution_flag(inputs, "a convolution; an input of all stands for every batch and size of image")
    inputs.add_argument("--tp", action="append", type=int, help="the models' tensor-parallel size (default: 1)")
    inputs.add_argument("--ep", action="append", type=int, help="the models' expert-parallel size (default: 1)")
    inputs.add_argument("--for", dest="for_", choices=ENGINES, help="only what jitgemm calls for the models there")
    inputs.add_argument("--lora", action="store_true", help="the server named by --for runs with LoRA enabled")
    inputs.add_argument("--max-tokens", type=int, metavar="M", help="narrow every M to those up to this")
    parser.add_argument("--jobs", type=int, help="compiles at a time (default: as CPUs and memory allow, up to 16)")
    _add_call_flags(parser, "cover this cap alone (default: any)")


def requests_named(arguments: argparse.Namespace, on_uncovered: Callable[[str], None] = warn_once) -> list[Request]:
    files = [*arguments.model, *arguments.manifest]
    if not (arguments.shape or arguments.conv or files):
        raise ArgumentError("name some problems with --shape, --conv, --model or --manifest")
    sources = [*map(parse_shape, arguments.shape), *_convolutions(arguments), *files]
    # The steps describe each --conv, and not the inputs beside it.
    fields = {name: value for name, value in _given(arguments).items() if not (arguments.conv and name in STEPS)}
    of_models = {name: getattr(arguments, name) for name in ("tp", "ep", "max_tokens", "for_", "lora")}
    return requests_from(
        sources, fields, **of_models, target=lambda: target_from(arguments), survey=_survey, on_uncovered=on_uncovered
    )


def _survey(model: Any, **settings: Any) -> Any:
    from jitgemm.integrations.torch.converting.survey import survey  # only now, since it imports torch

    return survey(model, **settings)


def add_one_problem_flags(parser: argparse.ArgumentParser) -> None:
    """All that describes a single call."""
    problem = parser.add_mutually_exclusive_group(required=True)
    problem.add_argument("--shape", action="append", metavar="MxNxK")
    add_convolution_flag(problem, "a convolution, as in 1x540x960x16 16x3x3x16")
    _add_call_flags(parser, "the most SMs to use (default: all)")


def add_convolution_flag(parser: Any, text: str, with_steps: bool = False) -> None:
    parser.add_argument("--conv", action="append", default=[], nargs=2, metavar=("NxHxWxC", "KxRxSxC"), help=text)
    for name in STEPS if with_steps else ():
        _add_field(parser, name)


def one_problem_from(arguments: argparse.Namespace) -> Problem:
    if convolutions := _convolutions(arguments):
        if len(convolutions) > 1 or len(convolutions[0].shape.ms) > 1:
            raise ArgumentError("this command takes one --conv, with one size of input")
        return request_of(convolutions[0].shape, {**_given(arguments), **convolutions[0].fields}).problem
    shape, *others = map(parse_shape, arguments.shape)
    if others or len(shape.ms) > 1:
        raise ArgumentError(f"this command takes one --shape with one M, not {' and '.join(arguments.shape)}")
    return request_of(shape, _given(arguments)).problem


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser, "config", "as jitgemm.Config; the planner fills in the rest", CONFIG_FIELDS)


def config_from(arguments: argparse.Namespace) -> Config:
    return config_of({name: getattr(arguments, name) for name in CONFIG_FIELDS})


def options_named(arguments: argparse.Namespace) -> Options:
    return options_of(_given(arguments))


def target_from(arguments: argparse.Namespace) -> Target:
    return driver.target_named(arguments.target, "--target h100")


def _add_call_flags(parser: argparse.ArgumentParser, sm_count_help: str) -> None:
    parser.add_argument("--target", help=f"{', '.join(CARDS)}, or like sm_90a:114 (default: the GPU present)")
    parser.add_argument("--sm-count", type=int, help=sm_count_help)
    _add_fields(parser, "problem", "as jitgemm.Problem", PROBLEM_FIELDS)
    _add_fields(parser, "options", "as jitgemm.gemm", (name for name in OPTION_FIELDS if name != "sm_count"))
    add_config_flags(parser)


def _add_fields(parser: argparse.ArgumentParser, title: str, description: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title, description)
    for name in names:
        _add_field(group, name)


def _add_field(parser: Any, name: str) -> None:
    """Every default is None, so that a flag that was left out can be told from one that was given."""
    field = FIELDS[name]
    if field.type in (bool, bool | None):
        details: dict[str, Any] = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
    else:
        details = {key: field.metadata[key] for key in ("choices", "metavar")}
        details["type"] = int if field.type in (int, int | None) else str
    parser.add_argument(flag_of(name), default=None, help=field.metadata["help"], **details)


def _convolutions(arguments: argparse.Namespace) -> list[Flattened]:
    if arguments.conv and (arguments.window or arguments.image):
        raise ArgumentError("--conv sets --window and --image, which are for --shape; leave them out")
    return [flattened(x, weight, _given(arguments)) for x, weight in arguments.conv]


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.batch is not None:
        checks.integer("--batch", arguments.batch, 1)
    return {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
