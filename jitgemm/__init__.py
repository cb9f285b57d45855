"""GEMM kernels written for your exact weights at run time, cached on disk, and kept within the SMs you allow."""

import importlib

# Any library may import jitgemm and never call it, so the code is imported when a public name is first used.
from jitgemm.compiler import forks as _forks

TYPE_CHECKING = False  # not from typing, which is slow to import
if TYPE_CHECKING:
    from jitgemm.api.calls import gemm, linear
    from jitgemm.api.conv import conv2d
    from jitgemm.api.explain import configs, explain
    from jitgemm.api.grouped import grouped_gemm
    from jitgemm.api.plan import Plan, plan
    from jitgemm.api.tune import tune
    from jitgemm.api.warming import freeze, preload, warm
    from jitgemm.cache.counters import Stats, stats
    from jitgemm.explaining.explanation import Explanation
    from jitgemm.runtime.arrays.array import Array
    from jitgemm.spec.config import Config
    from jitgemm.spec.errors import (
        ArgumentError,
        ArgumentTypeError,
        CompileError,
        ConfigError,
        DriverError,
        Error,
        MissError,
        UnsupportedError,
    )
    from jitgemm.spec.problem import Problem
    from jitgemm.tuning.tune_report import TuneReport
    from jitgemm.warming.report import WarmReport

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "CompileError",
    "Config",
    "ConfigError",
    "DriverError",
    "Error",
    "Explanation",
    "MissError",
    "Plan",
    "Problem",
    "Stats",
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

# The imports above, for run time.
_HOMES = {
    "api.calls": ("gemm", "linear"),
    "api.conv": ("conv2d",),
    "api.explain": ("configs", "explain"),
    "api.grouped": ("grouped_gemm",),
    "api.numpy_calls": (),  # and with it NumPy, which all planning needs
    "api.plan": ("Plan", "plan"),
    "api.tune": ("tune",),
    "api.warming": ("freeze", "preload", "warm"),
    "cache.counters": ("Stats", "stats"),
    "explaining.explanation": ("Explanation",),
    "runtime.arrays.array": ("Array",),
    "spec.config": ("Config",),
    "spec.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "spec.problem": ("Problem",),
    "tuning.tune_report": ("TuneReport",),
    "warming.report": ("WarmReport",),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _forks.postponed():
            for home, names in _HOMES.items():
                module = importlib.import_module(f"{__name__}.{home}")
                for each in names:
                    globals().setdefault(each, getattr(module, each))
        # Python looks attributes up more slowly in a module that has this function.
        globals().pop("__getattr__", None)
        return globals()[name]
