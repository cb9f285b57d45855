"""Rules that several families have."""

from collections.abc import Callable
from typing import Any

from jitgemm.kernels.family import Rule


def _cuts_k(layout: Any) -> str | None:
    split_k, stream_k = layout.wanted.split_k or 1, bool(layout.wanted.stream_k)
    return f"they are {split_k} and {stream_k}" if split_k > 1 or stream_k else None


WHOLE_K = Rule("whole-k", "Neither `split_k` nor `stream_k` is used", _cuts_k)


def registers(sharers: Callable[[Any], str]) -> Rule[Any]:
    """`sharers` says among whom a layout divides the SM's registers."""

    def excess(layout: Any) -> str | None:
        if layout.registers_needed <= layout.register_limit:
            return None
        working = layout.registers_needed - layout.accumulators
        return f"{layout.accumulators} + {working} exceeds the {layout.register_limit} that {sharers(layout)} get"

    return Rule(
        "registers", "A thread's accumulators and working registers fit its share of the SM's registers", excess
    )
