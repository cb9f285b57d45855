"""The public names. The functions hold the docstrings, and leave the work to the packages below."""

from jitgemm.api.calls import conv2d, gemm, grouped_gemm, linear
from jitgemm.api.planning import configs, explain, plan
from jitgemm.api.warming import freeze, preload, tune, warm
from jitgemm.arrays.array import Array
from jitgemm.dispatch.plan import Plan
from jitgemm.errors import *
from jitgemm.explaining.explanation import Explanation
from jitgemm.jit.cache.counters import Stats, stats
from jitgemm.jit.program import CompiledProgram, Program
from jitgemm.jit.tensor_map import TensorMap
from jitgemm.spec.config import Config
from jitgemm.spec.problem import Problem
from jitgemm.tuning.report import TuneReport
from jitgemm.workloads.warming import WarmReport
