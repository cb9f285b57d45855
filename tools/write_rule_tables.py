"""Writes docs/rules.md from the families' own lists of rules.

python -m tools.write_rule_tables
"""

import textwrap
from pathlib import Path

from jitgemm.kernels import EVERY_FAMILY

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"

_BASES = {"simt": "mma", "patch": "mma"}

INTRODUCTION = """\
# Rules

When you force a [`Config`](planning.md#config), jitgemm checks it against these rules before it compiles anything. The
`ConfigError` names each broken rule, shows the numbers that break it, and suggests the nearest legal configs. This page
is generated from the code by `python -m tools.write_rule_tables`.

Three rules are checked before those of a family:

| Rule | Statement |
|---|---|
| `cluster-within-sm-count` | A cluster has no more CTAs than `sm_count` |
| `batch-invariant` | With `batch_invariant=True`, `stream_k` is off, and `split_k` is 1 or the weight's parts of K |
| `wgmma-fields` | For wgmma, `stream_k` is off and `instruction` is left out |
"""


def page() -> str:
    return INTRODUCTION + "".join(f"\n## {name}\n\n{_rules_of(name)}" for name in EVERY_FAMILY)


def _rules_of(family: str) -> str:
    """Those that it shares with the family it builds on are only named."""
    rows, base = _rows_of(family), _BASES.get(family)
    shared = [name for name, row in rows.items() if base and _rows_of(base).get(name) == row]
    table = "| Rule | Statement |\n|---|---|\n" + "".join(row for name, row in rows.items() if name not in shared)
    names = ", ".join(f"`{name}`" for name in shared)
    note = textwrap.fill(f"These rules of [{base}](#{base}) apply too: {names}.", 120, break_on_hyphens=False)
    return f"{table}\n{note}\n" if shared else table


def _rows_of(family: str) -> dict[str, str]:
    return {rule.name: f"| `{rule.name}` | {rule.statement} |\n" for rule in EVERY_FAMILY[family].RULES}


if __name__ == "__main__":
    PAGE.write_text(page())
