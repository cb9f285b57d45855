"""Reads what ptxas says about a kernel."""

import re
from typing import NamedTuple


class Report(NamedTuple):
    registers: int
    local_bytes: int  # stack and spills
    notes: tuple[str, ...]  # ptxas reports serialised wgmma and ignored setmaxnreg only as C75xx information

    @property
    def flaws(self) -> tuple[str, ...]:
        """What makes this kernel slower than it was written to be."""
        return (f"{self.local_bytes} bytes of stack and spills",) * bool(self.local_bytes) + self.notes


def read_report(log: str) -> Report:
    registers = re.findall(r"Used (\d+) registers", log)
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)
    notes = tuple(line.strip() for line in log.splitlines() if re.search(r"\bC75\d\d\b", line))
    return Report(max(map(int, registers), default=0), max(map(int, local), default=0), notes)
