"""What precedes the first launch of a prepared call: it is recorded, and its kernels are loaded."""

import functools
import logging
import os
from collections.abc import Sequence

from jitgemm.cache import misses
from jitgemm.inputs.recorder import recorder_for
from jitgemm.inputs.request import request_for_call
from jitgemm.kernels.family import Kernel, Sizes
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem, Traits
from jitgemm.warming.kernels import covering_command

_log = logging.getLogger("jitgemm")

# A model's weights of one kind seldom have as many different sizes as this.
_SUSPICIOUS_COMPILES = 6

# The sizes that were compiled in, for each kind of call that has missed.
_missed_sizes: dict[Traits, set[Sizes]] = {}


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
    _hint_at_dynamic(kernel, options)


def _hint_at_dynamic(kernel: Kernel, options: Options) -> None:
    seen = _missed_sizes.setdefault(kernel.traits._replace(align_a=0, align_b=0, align_out=0), set())  # sizes set those
    if len(seen) >= _SUSPICIOUS_COMPILES:
        return
    seen.add(kernel.sizes)
    if len(seen) == _SUSPICIOUS_COMPILES:
        changing = [letter for letter in "mnk" if len({getattr(sizes, letter) for sizes in list(seen)}) > 1]
        _log.warning(
            "compiled kernels for %d different sizes of %s. If that changes from call to call, pass dynamic=%r, and "
            "one set of kernels will serve every size",
            len(seen),
            " and ".join(map(str.upper, changing)),
            "".join(letter for letter in "mnk" if letter in changing or letter in options.dynamic),
        )
