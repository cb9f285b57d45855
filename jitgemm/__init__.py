"""GEMM kernels written for your exact weights at run time, cached on disk, and kept within the SMs you allow."""

from jitgemm.api.calls import gemm, linear
from jitgemm.api.explain import configs, explain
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
    "explain",
    "freeze",
    "gemm",
    "linear",
    "plan",
    "preload",
    "stats",
    "tune",
    "warm",
]
