"""Checked reading of a config.json's fields."""

from collections.abc import Mapping
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks
from jitgemm.spec.problem import MAX_EXTENT


class ModelConfig:
    """`defaults` stand for absent fields, and `prefix` is where these fields lie in the file."""

    def __init__(self, fields: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self._fields, self._prefix = {**defaults, **fields}, prefix

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def size(self, name: str, otherwise: int | None = None, least: int = 1) -> int:
        """`otherwise` stands for a field that is absent or null."""
        if (value := self.get(name)) is not None:
            return checks.integer(self._prefix + name, value, least, MAX_EXTENT)
        if otherwise is None:
            raise ArgumentError(f"{self._prefix}{name} is missing, and the layers' shapes depend on it")
        return otherwise

    def count(self, name: str) -> int:
        """Of something that a model need not have."""
        return self.size(name, otherwise=0, least=0)

    def flag(self, name: str) -> bool:
        return self.get(name) is not None and checks.flag(self._prefix + name, self.get(name))

    def share(self, name: str, tp: int, otherwise: int | None = None) -> int:
        """One rank's part of a size."""
        size = self.size(name, otherwise)
        if size % tp:
            raise ArgumentError(f"{self._prefix}{name} is {size}, which tp = {tp} does not divide; choose another tp")
        return size // tp
