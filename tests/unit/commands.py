"""Runs `jitgemm` commands and reads their JSON."""

import contextlib
import io
import json

from jitgemm.cli import main


def report(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments), "--json"]) == status
    return json.loads(printed.getvalue())


def listed(source, *flags):
    """The name and the flags of each call that warming a manifest, a recording or a model would cover."""
    rows = report("warm", "--target", "h100", "--dry-run", "--manifest", source, *flags)["problems"]
    return [(row["name"], row["flags"]) for row in rows]


def calls_in(source, *flags):
    return [call for _, call in listed(source, *flags)]
