"""The folders that a look-up passes through: the writable one, and then the read-only ones."""

import os
from pathlib import Path

from jitgemm.cache.folder import cache_root


def read_only_roots() -> list[Path]:
    """An empty item names nothing, so `$JITGEMM_READ_ONLY_CACHES:/more` does not bring in the working directory."""
    items = (item.strip() for item in os.environ.get("JITGEMM_READ_ONLY_CACHES", "").split(os.pathsep))
    named = dict.fromkeys(Path(os.path.expanduser(item)) for item in items if item)
    return [root for root in named if root != cache_root()]


def roots() -> list[Path]:
    """Every layer, in the order of a look-up."""
    return [root for root in (cache_root(), *read_only_roots()) if root is not None]
