"""What precedes the first launch of a prepared call: it is recorded, and its kernels are loaded."""

import functools
import os
from collections.abc import Sequence

from jitgemm.cache import misses
from jitgemm.inputs.recorder import recorder_for
from jitgemm.inputs.request import request_for_call
from jitgemm.kernels.family import Kernel
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.warming.kernels import covering_command


def load_kernels(problem: Problem, options: Options, launches: Sequence[Launch], device: int) -> None:
    if not launches:
        return
    if path := os.environ.get("JITGEMM_RECORD"):
        recorder_for(path).record(problem, options)
    misses.policy()  # a mistyped one should show now, not at the first miss
    for launch in launches:
        modules.load(launch.kernel, device, functools.partial(_missed, launch.kernel, problem, options, device))


def _missed(kernel: Kernel, problem: Problem, options: Options, device: int) -> None:
    request = request_for_call(problem, options)
    misses.missed(f"the kernel for {request.shape}", covering_command(kernel, request, driver.device(device).target))
