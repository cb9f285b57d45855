"""The kernel that adds a served model's residual and norms it."""

from jitgemm import process
from jitgemm.jit.program import Program
from jitgemm.kernels.family import template_named
from jitgemm.spec.basics import ceil_div

NORM_PIECE = 8  # elements that a thread moves at once
MAX_NORM_WIDTH = 16384  # a row stays in registers


def norm_threads(width: int) -> int:
    """Few enough that the CTA fits on an SM beside a GEMM's."""
    return min(256 if width <= 8192 else 512, 32 * ceil_div(width, 32 * NORM_PIECE))


@process.once
def norm_program(width: int, dtype: str) -> Program:
    constants = {"width": width, "dtype": dtype, "threads": norm_threads(width)}
    return Program(template_named("serving/norm.cu.j2"), "jitgemm_norm", constants=constants)
