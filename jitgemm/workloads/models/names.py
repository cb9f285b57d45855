"""The names of a model's modules, and the lists by which a checkpoint picks some of them."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.text import shown

# The projections of one input that servers load into one weight, by that weight's name.
FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("wk_weights_proj", ("wk", "weights_proj")),
)

# transformers has renamed these, and checkpoints have both the old names and the new.
_RENAMED = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.layers\.", "language_model.model.layers."),
    (r"^model\.layers\.", "model.language_model.layers."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^lm_head$", "language_model.lm_head"),
    (r"^model\.", ""),
    (r"\.mlp\.experts\.", ".block_sparse_moe.experts."),
    *((rf"(?<=experts\.0\.){new}_proj$", old) for new, old in {"gate": "w1", "down": "w2", "up": "w3"}.items()),
    *((rf"\.(?:{'|'.join(parts)})$", f".{whole}") for whole, parts in FUSED),
)


class Names:
    """Each entry is a regular expression after "re:", a name with `*` in it, or whole parts of a dotted name."""

    def __init__(self, field: str, entries: Any) -> None:
        entries = [entries] if isinstance(entries, str) else entries
        if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
            raise ArgumentTypeError(f"{field} must be a list of modules' names, not {shown(entries)}")
        self._plain = {entry.strip(".") for entry in entries}
        self._patterns = list(_patterns(field, entries))

    def __contains__(self, path: str) -> bool:
        spellings, runs = _ways_to_name(path)
        return not self._plain.isdisjoint(runs) or any(
            pattern.match(spelling) for pattern in self._patterns for spelling in spellings
        )


def _patterns(field: str, entries: Iterable[str]) -> Iterator[re.Pattern[str]]:
    for entry in entries:
        if entry.startswith("re:"):
            try:
                yield re.compile(entry.removeprefix("re:"))
            except (re.error, RecursionError, OverflowError) as error:
                raise ArgumentError(f"{field} has {shown(entry)}, which is no regular expression: {error}") from None
        elif "*" in entry:  # ModelOpt means a wildcard, and transformers a regular expression's ".*"
            yield re.compile(".*".join(map(re.escape, re.split(r"(?:\.?\*)+(?!\.)|\*+", entry))) + r"(?:\.|$)")


@functools.lru_cache(maxsize=4096)
def _ways_to_name(path: str) -> tuple[frozenset[str], frozenset[str]]:
    """Its spellings, and each run of their parts."""
    spellings = {path}
    for old, new in _RENAMED:
        spellings |= {re.sub(old, new, spelling) for spelling in spellings}
    split = [spelling.split(".") for spelling in spellings]
    runs = (".".join(parts[first:last]) for parts in split for last in range(len(parts) + 1) for first in range(last))
    return frozenset(spellings), frozenset(runs)
