"""Other libraries' arrays: where their memory is, which stream is current, and how to allocate a result."""

from typing import Any

from jitgemm.compiler import forks
from jitgemm.runtime.arrays.library import Library

# Filled as types are met, so that no library is imported before the caller has imported it.
LIBRARIES: dict[type, Library] = {}


def library_of(array: Any) -> Library:
    kind = type(array)
    if kind not in LIBRARIES:
        LIBRARIES[kind] = _adapter({base.__module__.partition(".")[0] for base in kind.__mro__})
    return LIBRARIES[kind]


@forks.postponed()
def _adapter(packages: set[str]) -> Library:
    if "torch" in packages:
        from jitgemm.runtime.arrays.torch import Torch

        return Torch()
    if "cupy" in packages:
        from jitgemm.runtime.arrays.cupy import CuPy

        return CuPy()
    if packages & {"jax", "jaxlib"}:
        from jitgemm.runtime.arrays.jax import Jax

        return Jax()
    return Library(on_host="numpy" in packages)
