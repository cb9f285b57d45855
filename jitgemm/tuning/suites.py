"""The benchmark shapes: linear layers of real models, at the batch sizes that servers run."""

import csv
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    suite: str
    name: str
    m: int
    n: int
    k: int


def suites() -> dict[str, list[Case]]:
    found: dict[str, list[Case]] = {}
    with Path(__file__).with_name("shapes.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            found.setdefault(row["suite"], []).append(Case(row["suite"], row["name"], *(int(row[x]) for x in "mnk")))
    return found
