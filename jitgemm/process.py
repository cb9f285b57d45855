"""What jitgemm has learned or been told in this process. A test replaces `current` to start afresh.

Pure functions of frozen values are not state, and use `functools.cache`.
"""

import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

log = logging.getLogger("jitgemm")

# Bounds memory however many shapes pass through. A call that has fallen out is planned again, but never recompiled.
GENERATION = 768


class RecentCalls:
    """A bounded cache of prepared calls. Two generations stand in for an LRU, which would slow each hit."""

    def __init__(self) -> None:
        self.recent: dict[Any, Any] = {}
        self.older: dict[Any, Any] = {}

    def get(self, key: Any, prepare: Callable[..., Result], *arguments: Any) -> Result:
        try:
            found: Result | None = self.recent.get(key) or self.older.pop(key, None)
        except TypeError:  # an unhashable option, which preparing will name
            found = None
        return self.keep(key, found or prepare(*arguments))

    def keep(self, key: Any, value: Result) -> Result:
        if len(self.recent) >= GENERATION:
            self.older, self.recent = self.recent, {}
        self.recent[key] = value
        return value


class Process:
    def __init__(self) -> None:
        self.overrides: dict[str, str] = {}  # of environment variables
        self.calls = RecentCalls()
        self.launchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.results: dict[object, dict[Any, Any]] = defaultdict(dict)  # of each function under `once`


current = Process()


class once(Generic[Parameters, Result]):
    """Remembers the results of a function that asks the driver or the disk, or that makes a mutable object."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        known: dict[Any, Result] = current.results[self]
        if arguments in known:
            return known[arguments]
        return known.setdefault(arguments, self._function(*arguments, **keywords))

    def forget(self) -> None:
        current.results.pop(self, None)


@once
def warn_once(message: str) -> None:
    log.warning("%s", message)
