"""Show which kernel a problem gets, why, and how it fills the GPU. With --target, no GPU is needed."""

import argparse
import dataclasses

from jitgemm.cli import output, parsing
from jitgemm.explaining.explanation import explanation_of, launches_of
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch
from jitgemm.jit.sass import disassemble
from jitgemm.planning.launch import multiplying
from jitgemm.spec.fields import chosen_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--show", choices=("cuda", "ptx", "sass"), help="print the kernel's code instead of the report")
    parsing.add_one_problem_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    problem, options = parsing.one_problem_from(arguments), parsing.options_named(arguments)
    target = parsing.target_from(arguments)
    code = arguments.show and _code(multiplying(launches_of(problem, target, options)).kernel.build, arguments.show)
    if arguments.json:
        explanation = explanation_of(problem, target, options)
        facts = {name: value for name, value in dataclasses.asdict(explanation).items() if not name.startswith("_")}
        facts["config"] = chosen_fields(explanation.config)
        output.print_json(facts | ({arguments.show: code} if code else {}))
    else:
        print(code.rstrip("\n") if code else explanation_of(problem, target, options))
    return 0


def _code(build: Build, form: str) -> str:
    if form == "cuda":
        return build.render()
    if form == "ptx":
        return build.compile("PTX").code.rstrip(b"\0").decode()
    return disassemble(fetch(build).entry.cubin)
