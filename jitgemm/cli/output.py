"""Tables and progress, on a terminal or in a log."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jitgemm.spec import checks
from jitgemm.text import printable

Item = TypeVar("Item")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def printable_lines(text: str) -> str:
    """For text that holds users' names and paths."""
    return "\n".join(map(printable, text.split("\n")))


def add_listing_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--filter", action="append", default=[], metavar="TEXT", help="list only rows that hold this text; repeatable"
    )
    parser.add_argument("--limit", type=int, metavar="COUNT", help="list at most this many rows")


def listed(items: Iterable[Item], row_of: Callable[[Item], Sequence[str]], arguments: argparse.Namespace) -> list[Item]:
    """The items that --filter and --limit leave."""
    limit = None if arguments.limit is None else checks.integer("--limit", arguments.limit, 1)
    wanted = [text.lower() for text in arguments.filter]
    return [item for item in items if all(text in " ".join(row_of(item)).lower() for text in wanted)][:limit]


def with_progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """A bar on a terminal, and otherwise a plain line for each tenth. Both go to stderr."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, label, total, console=Console(stderr=True), transient=True)
        return
    for done, item in enumerate(items, 1):
        yield item
        if done * 10 // total > (done - 1) * 10 // total:
            print(f"{label} {done}/{total}", file=sys.stderr, flush=True)
