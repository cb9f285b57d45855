"""Writes docs/rules.md from the families' own lists of rules.

python -m tools.write_rule_tables
"""

from pathlib import Path

from jitgemm.kernels import EVERY_FAMILY

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"

INTRODUCTION = """\
# Rules

A config is checked against its family's rules before it is compiled. A `ConfigError` lists every broken rule with its
arithmetic, and the nearest legal configs. `python -m tools.write_rule_tables` writes this page.

Three more rules apply before a family's:

| Rule | Statement |
|---|---|
| `cluster-within-sm-count` | A cluster has no more CTAs than `sm_count` |
| `batch-invariant` | With `batch_invariant=True`, neither `split_k` nor `stream_k` is used |
| `wgmma-fields` | For wgmma, `stream_k` is off and `instruction` is left out |
"""


def page() -> str:
    tables = (
        f"\n## {name}\n\n| Rule | Statement |\n|---|---|\n"
        + "".join(f"| `{rule.name}` | {rule.statement} |\n" for rule in family.RULES)
        for name, family in EVERY_FAMILY.items()
    )
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
