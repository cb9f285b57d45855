"""A checkpoint's settings, read with checks."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.spec import checks
from jitgemm.text import shown

Key = str | tuple[str, ...]  # several are spellings of one setting


class Config:
    def __init__(self, name: str, values: Any) -> None:
        values = values.to_dict() if hasattr(values, "to_dict") else values
        if not isinstance(values, Mapping):
            raise ArgumentTypeError(f"{name} must be a dict or have to_dict(), but is {shown(values)}")
        self.name, self.values = name, values

    def get(self, key: Key, default: Any = None) -> Any:
        """Null counts as absent, and text is in lower case."""
        found = {each: _plain(self.values[each]) for each in _spellings(key) if self.values.get(each) is not None}
        first = next(iter(found.values()), default)
        if any(value != first for value in list(found.values())[1:]):
            raise ArgumentError(f"{self.name} contradicts itself, with {shown(found)}")
        return first

    def need(self, key: Key, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise ArgumentError(f"{self.name} has no {_spellings(key)[0]}; its keys are {shown(list(self.values))}")
        return value

    def choice(self, key: Key, covered: Collection[Any], default: Any = None) -> Any:
        value = self.need(key, default)
        if not any(type(value) is type(each) and value == each for each in covered):
            name = next((each for each in _spellings(key) if each in self.values), _spellings(key)[0])
            raise UnsupportedError(
                f"{self.name} has {name}={shown(value)}, which is not covered; jitgemm reads "
                f"{', '.join(map(repr, covered))}"
            )
        return value

    def flag(self, key: str, default: bool) -> bool:
        return checks.flag(key, self.get(key, default))

    def section(self, key: str) -> "Config":
        """Empty if it is absent."""
        return Config(str(key), self.get(key, {}))


def _spellings(key: Key) -> tuple[str, ...]:
    return key if isinstance(key, tuple) else (key,)


def _plain(value: Any) -> Any:
    value = value.value if isinstance(value, Enum) else value
    return value.lower() if isinstance(value, str) else value
