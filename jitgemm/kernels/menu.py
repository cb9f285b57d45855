"""What the families' menus have in common: checking candidates against rules, and costing them all at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from jitgemm.kernels.family import Rule, Workload
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ConfigError

if TYPE_CHECKING:
    from jitgemm.kernels.family import Floats


class Candidate(Protocol):
    cluster_size: int

    @property
    def config(self) -> Config: ...


Layout = TypeVar("Layout", bound=Candidate)


def legal(layouts: Sequence[Layout], rules: Sequence[Rule[Layout]], wanted: Config) -> list[Layout]:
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


class CostedMenu:
    """`model` takes the columns of `features` and a `Workload` of rows, and gives microseconds."""

    def __init__(self, layouts: Sequence[Candidate], features: Any, model: Callable[[Any, Any], Any]) -> None:
        import numpy as np

        self._layouts, self._model = layouts, model
        self._table = np.asarray(features, np.float32)
        self._columns = list(self._table.T.copy()[:, :, None])
        self.smallest_cluster = min(layout.cluster_size for layout in layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def config(self, index: int) -> Config:
        return self._layouts[index].config

    def microseconds(self, workloads: Sequence[Workload]) -> Floats:
        import numpy as np

        times: Floats = self._model(self._columns, Workload(*np.array(workloads, np.float32).T.copy()))
        return times

    def subset(self, indices: Sequence[int]) -> CostedMenu:
        return CostedMenu([self._layouts[index] for index in indices], self._table[list(indices)], self._model)
