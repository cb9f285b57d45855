"""GEMM kernels written for your exact weights at run time, cached on disk, and kept within the SMs you allow."""

import importlib

# Any library may import jitgemm and never call it, so the code behind a public name is imported on its first use.
from jitgemm import forks as _forks

TYPE_CHECKING = False  # not from typing, which is slow to import
if TYPE_CHECKING:
    from jitgemm import math
    from jitgemm.api.calls import conv2d, gemm, grouped_gemm, linear, moe, quantize
    from jitgemm.api.planning import configs, explain, plan
    from jitgemm.api.warming import freeze, preload, tune, warm
    from jitgemm.arrays.array import Array
    from jitgemm.dispatch.plan import Plan
    from jitgemm.errors import *
    from jitgemm.explaining.explanation import Explanation
    from jitgemm.jit.cache.counters import Stats, stats
    from jitgemm.jit.program import CompiledProgram, Program
    from jitgemm.jit.tensor_map import TensorMap
    from jitgemm.packing.weight import PackedWeight, pack
    from jitgemm.spec.config import Config
    from jitgemm.spec.epilogues import Epilogue, epilogue
    from jitgemm.spec.problem import Problem
    from jitgemm.tuning.report import TuneReport
    from jitgemm.workloads.warming import WarmReport

__version__ = "0.1.0"

# The imports above, for run time.
_NAMES = {
    "api.calls": ("conv2d", "gemm", "grouped_gemm", "linear", "moe", "quantize"),
    "api.planning": ("configs", "explain", "plan"),
    "api.warming": ("freeze", "preload", "tune", "warm"),
    "arrays.array": ("Array",),
    "dispatch.plan": ("Plan",),
    "errors": (
        *("ArgumentError", "ArgumentTypeError", "CompileError", "ConfigError"),
        *("DriverError", "Error", "MissError", "UnsupportedError"),
    ),
    "explaining.explanation": ("Explanation",),
    "jit.cache.counters": ("Stats", "stats"),
    "jit.program": ("CompiledProgram", "Program"),
    "jit.tensor_map": ("TensorMap",),
    "packing.weight": ("PackedWeight", "pack"),
    "spec.config": ("Config",),
    "spec.epilogues": ("Epilogue", "epilogue"),
    "spec.problem": ("Problem",),
    "tuning.report": ("TuneReport",),
    "workloads.warming": ("WarmReport",),
}
_HOMES = {name: f"{__name__}.{home}" for home, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:  # or type checkers would accept any name
    __all__ = sorted(_HOMES)

    def __dir__():
        return sorted({*globals(), *_HOMES, "math"})

    def __getattr__(name):
        if name == "math":  # not in __all__, where `import *` would hide Python's own
            with _forks.postponed():
                return importlib.import_module(f"{__name__}.math")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _forks.postponed():
            return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))
