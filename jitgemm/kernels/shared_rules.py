"""Named conditions on a config, and those that several families have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jitgemm.errors import ConfigError
from jitgemm.spec.config import Config

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    """A named condition on a config. `broken_by` returns the failing arithmetic, or None."""

    name: str
    statement: str
    broken_by: Callable[[Subject], str | None]


class RuleList(list[Rule[Subject]]):
    def add(self, name: str, statement: str) -> Callable[[Callable[[Subject], str | None]], None]:
        """A decorator that makes a rule of a check."""
        return lambda check: self.append(Rule(name, statement, check))


def legal(layouts: Sequence[Any], rules: Sequence[Rule[Any]], wanted: Config) -> list[Any]:
    """The layouts that break no rule. If there are none, the error lists what the closest one breaks."""
    passing = [layout for layout in layouts if not any(rule.broken_by(layout) for rule in rules)]
    if passing:
        return passing
    closest = min(layouts, key=lambda layout: sum(bool(rule.broken_by(layout)) for rule in rules))
    broken = {rule: detail for rule in rules if (detail := rule.broken_by(closest))}
    raise ConfigError(
        f"{wanted} has no legal completion. The closest, {closest.config}, breaks:"
        + "".join(f"\n  {rule.name}: {rule.statement}, but {detail}" for rule, detail in broken.items()),
        tuple(rule.name for rule in broken),
    )


def _cuts_k(layout: Any) -> str | None:
    split_k, stream_k = layout.wanted.split_k or 1, bool(layout.wanted.stream_k)
    return f"they are {split_k} and {stream_k}" if split_k > 1 or stream_k else None


WHOLE_K = Rule("whole-k", "Neither `split_k` nor `stream_k` is used", _cuts_k)

FIXED_TILES = Rule[Any]("fixed-tiles", "`elastic` is off", lambda layout: "it is on" if layout.wanted.elastic else None)

NO_SLICES_IF_INVARIANT = Rule[Any](
    "no-slices-if-invariant",
    "With `batch_invariant=True`, the warp tile has the tile's K",
    lambda layout: f"it makes {layout.slices} slices" if layout.traits.batch_invariant and layout.slices > 1 else None,
)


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


def stages(most: int) -> Rule[Any]:
    return Rule(
        "stages", f"There are 2 to {most} stages", lambda x: None if 2 <= x.stages <= most else f"there are {x.stages}"
    )
