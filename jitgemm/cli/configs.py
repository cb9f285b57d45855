"""List the legal configs for a problem, fastest estimate first. With --target, no GPU is needed."""

import argparse

from jitgemm.cli import output, parsing
from jitgemm.explaining.choice import candidates
from jitgemm.spec.config import brief
from jitgemm.spec.fields import chosen_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parsing.add_one_problem_flags(parser)
    output.add_listing_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    problem, options = parsing.one_problem_from(arguments), parsing.options_named(arguments)
    times = candidates(problem, parsing.target_from(arguments), options)
    configs = output.listed(times, lambda config: [brief(config)], arguments)
    if arguments.json:
        output.print_json([chosen_fields(config) for config in configs])
    else:
        rows = [(f"{times[config]:.1f}", brief(config)) for config in configs]
        output.print_table(("Estimated us", "Config"), rows, numeric=(0,))
    return 0
