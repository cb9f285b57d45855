"""Parses the command line, runs the command, and turns its errors into an exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

import jitgemm
from jitgemm.cli import bench, cache, configs, demo, doctor, explain, output, selftest, tune, warm
from jitgemm.errors import Error

_COMMANDS = (demo, doctor, warm, tune, cache, explain, configs, bench, selftest)

_FAILURE, _BAD_INPUT = 1, 2


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return output.printable_lines(super().format(record))


def dispatch(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="jitgemm", description=jitgemm.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jitgemm {jitgemm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        # An abbreviation that works today would break when a later flag shares its prefix.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("jitgemm: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except Error as error:
        print(output.printable_lines(f"jitgemm: {error}"), file=sys.stderr)
        return _BAD_INPUT if isinstance(error, ValueError | TypeError) else _FAILURE
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(output.printable_lines(f"jitgemm: {error}"), file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again, flushing at exit
        return _FAILURE
