"""Kernels that multiply nothing, and only copy an operand in another form. These two precede a packed GEMM."""

from typing import Any

from jitgemm import process
from jitgemm.kernels.arguments import Sizes, problem_constants
from jitgemm.kernels.family import Kernel
from jitgemm.spec.config import Config
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

THREADS = 256
CTAS_PER_SM = 4


def packed_copy(operand: str, traits: Traits, target: Target) -> Kernel:
    """For `a` it gathers an act-order weight's columns, and for `b` it unpacks. One serves every size and epilogue."""
    return _packed_copy(operand, traits.dtype, traits.b_format, traits.group_size, target.arch)


@process.once
def _packed_copy(operand: str, dtype: str, b_format: str | None, group: int | None, arch: str) -> Kernel:
    verb, traits = (
        "gather" if operand == "a" else "unpack",
        Problem(1, 1, 1, dtype, b_format=b_format, group_size=group),
    )
    return copying_kernel(
        f"jitgemm_{verb}_{b_format}_{dtype}", f"packing/{verb}.cu.j2", operand, traits.traits, arch, {}
    )


def copying_kernel(name: str, template: str, copies: str, traits: Traits, arch: str, more: dict[str, Any]) -> Kernel:
    sizes = Sizes(None, None, None)
    constants = problem_constants(traits, sizes) | {"name": name, "threads": THREADS, "ctas_per_sm": CTAS_PER_SM} | more
    return Kernel(
        name=name,
        arch=arch,
        template=template,
        constants=constants,
        traits=traits,
        sizes=sizes,
        config=Config(),
        cluster_tile=(1, 1),
        cluster_size=1,
        threads=THREADS,
        smem_bytes=0,
        ctas_per_sm=CTAS_PER_SM,
        copies=copies,
    )
