"""`coverage`: which of a model's weights jitgemm multiplies by."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from jitgemm.integrations.torch.converting.fusion import Fused
from jitgemm.integrations.torch.converting.stacking import stack_of
from jitgemm.integrations.torch.converting.survey import is_part_of_attention, survey, weight_count
from jitgemm.integrations.torch.served import Served
from jitgemm.spec.packing import Packed
from jitgemm.text import printable

# Why `convert` last left each module. Some reasons, such as `skip`, cannot be read from the model.
last_reasons: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Row(NamedTuple):
    """Layers of one class that are treated alike."""

    kind: str
    taken: bool
    note: str  # how they run, or why they were left
    names: tuple[str, ...]
    parameters: int
    share: float


@dataclass(frozen=True)
class Coverage:
    """Prints as a table."""

    rows: tuple[Row, ...]

    @property
    def share(self) -> float:
        """Of the parameters that the model multiplies by, the part that is taken."""
        total = sum(row.parameters for row in self.rows)
        return sum(row.parameters for row in self.rows if row.taken) / total if total else 0.0

    def __repr__(self) -> str:
        lines = [("Share", "Parameters", "Layers", "Class", "First", "Outcome")]
        for row in self.rows:
            outcome = ("taken" if row.taken else "left") + f": {row.note}" * bool(row.note)
            first = printable(row.names[0]) or "the model"
            lines.append((f"{row.share:.1%}", f"{row.parameters:,}", str(len(row.names)), row.kind, first, outcome))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = (
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, ">>><<<", widths, strict=True))
            for line in lines
        )
        total = f"jitgemm takes {self.share:.1%} of the parameters that the model multiplies by."
        return "\n".join([*map(str.rstrip, aligned), total])


def coverage(model: Any) -> Coverage:
    """What `convert` has taken of `model`, what it has left and why, by share of the parameters that it multiplies by.

    Embedding tables, biases and norms do not count. A quantised layer counts its weights, and not its bytes.
    """
    found = survey(model, fuse=False)
    return coverage_of(found.names, {**found.left, **last_reasons})


def coverage_of(names: Mapping[Any, str], reasons: Mapping[Any, str]) -> Coverage:
    parents = {child: module for module in names for child in module.children()}
    stacks = [module._layers() for module in names if isinstance(module, Fused)]
    fused = {layer for layers in stacks if layers and stack_of(layers) for layer in layers}
    groups = defaultdict(list)
    for module in filter(weight_count, names):
        if isinstance(module, Served):
            groups[type(module).__name__, True, ", ".join(_formats(module) + ["fused"] * (module in fused))].append(
                module
            )
        elif not is_part_of_attention(module, parents):
            reason = reasons.get(module, "it has not been converted")
            groups[type(module).__name__, False, reason].append(module)
    counts = {key: sum(map(weight_count, modules)) for key, modules in groups.items()}
    rows = [
        Row(*key, tuple(names[each] for each in modules), counts[key], counts[key] / sum(counts.values()))
        for key, modules in groups.items()
    ]
    return Coverage(tuple(sorted(rows, key=lambda row: (not row.taken, -row.parameters))))


def _formats(module: Any) -> list[str]:
    held = getattr(module, "_packed", None)
    weights = [getattr(getattr(each, "source", None), "packed", None) for each in module._parameters.values()]
    weights += held if isinstance(held, tuple) else [held]
    return sorted({f"packed as {each.packing.format}" for each in weights if isinstance(each, Packed)})
