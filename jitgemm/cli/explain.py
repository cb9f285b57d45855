"""Show which kernel a problem gets, why, and how it fills the GPU. With --target, no GPU is needed."""

import argparse
import dataclasses
from typing import Any

from jitgemm.cli import output, parsing
from jitgemm.explaining.experts import layer_explanation, named_launches
from jitgemm.explaining.explanation import Explanation, explanation_of, launches_of
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch
from jitgemm.jit.sass import disassemble
from jitgemm.planning.launch import multiplying
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--show", choices=("cuda", "ptx", "sass"), help="print the kernel's code instead of the report")
    parsing.add_one_problem_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    problem, options = parsing.one_problem_from(arguments), parsing.options_named(arguments)
    target = parsing.target_from(arguments)
    code = arguments.show and _shown(problem, target, options, arguments.show)
    explain = layer_explanation if problem.top_k else explanation_of
    if arguments.json:
        output.print_json(_facts(explain(problem, target, options)) | ({arguments.show: code} if code else {}))
    else:
        print(code.rstrip("\n") if code else explain(problem, target, options))
    return 0


def _facts(explanation: Explanation) -> dict[str, Any]:
    facts = {name: value for name, value in dataclasses.asdict(explanation).items() if not name.startswith("_")}
    return facts | {"config": chosen_fields(explanation.config), "gemms": list(map(_facts, explanation.gemms))}


def _shown(problem: Problem, target: Target, options: Options, form: str) -> str:
    if not problem.top_k:
        return _code(multiplying(launches_of(problem, target, options)).kernel.build, form)
    return "\n".join(
        f"// ======== Launch {number}: {job}\n{_code(launch.kernel.build, form)}"
        for number, (job, launch) in enumerate(named_launches(problem, target, options), 1)
    )


def _code(build: Build, form: str) -> str:
    if form == "cuda":
        return build.render()
    if form == "ptx":
        return build.compile("PTX").code.rstrip(b"\0").decode()
    return disassemble(fetch(build).entry.cubin)
