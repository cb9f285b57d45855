"""GEMM kernels written for your exact weights at run time, cached on disk, and kept within the SMs you allow."""

import importlib

# Any library may import jitgemm and never call it, so the code is imported when a public name is first used.
from jitgemm import forks as _forks

TYPE_CHECKING = False  # not from typing, which is slow to import
if TYPE_CHECKING:
    from jitgemm.api import *

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "CompileError",
    "CompiledProgram",
    "Config",
    "ConfigError",
    "DriverError",
    "Error",
    "Explanation",
    "MissError",
    "Plan",
    "Problem",
    "Program",
    "Stats",
    "TensorMap",
    "TuneReport",
    "UnsupportedError",
    "WarmReport",
    "configs",
    "conv2d",
    "explain",
    "freeze",
    "gemm",
    "grouped_gemm",
    "linear",
    "plan",
    "preload",
    "stats",
    "tune",
    "warm",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _forks.postponed():
            api = importlib.import_module(f"{__name__}.api")
            for each in __all__:
                globals().setdefault(each, getattr(api, each))
        # Python looks attributes up more slowly in a module that has this function.
        globals().pop("__getattr__", None)
        return globals()[name]
