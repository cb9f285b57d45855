"""How `Problem`, `Options` and `Config` declare a field. Its check, keyword, flag and manifest field follow."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from jitgemm.spec import checks

Check = Callable[[str, Any], Any]  # takes a field's name and value, and returns the value in its usual form


def option(
    default: Any, help: str, check: Check | Collection[str], *, metavar: str | None = None, keyword: bool = False
) -> Any:
    """`check` may be the choices. `keyword` marks a field of `Problem` that a call cannot read from its arrays."""
    choices = None if callable(check) else check
    checked = check if callable(check) else functools.partial(checks.choice, allowed=check)
    metadata = {"help": help, "check": checked, "choices": choices, "metavar": metavar, "keyword": keyword}
    return dataclasses.field(default=default, metadata=metadata)


def between(least: int, most: int) -> Check:
    return functools.partial(checks.integer, least=least, most=most)


@functools.cache
def fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """In the order of the class's signature."""
    return {field.name: field for field in sorted(dataclasses.fields(kind), key=lambda field: bool(field.kw_only))}


def check_fields(record: Any) -> None:
    values = vars(record)
    for name, field in fields_of(record.__class__).items():
        if field.metadata and values[name] is not field.default:
            values[name] = field.metadata["check"](name, values[name])


def chosen_fields(record: Any) -> dict[str, Any]:
    """Those that differ from their defaults."""
    fields = fields_of(record.__class__)
    return {name: value for name, field in fields.items() if (value := getattr(record, name)) != field.default}
