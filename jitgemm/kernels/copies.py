"""The kernels that may precede a packed GEMM, and leave it a copy of an operand in the workspace."""

from jitgemm import process
from jitgemm.kernels.arguments import Sizes, problem_constants
from jitgemm.kernels.family import Kernel
from jitgemm.spec.config import Config
from jitgemm.spec.problem import Problem, Traits
from jitgemm.spec.target import Target

THREADS = 256


def copying_kernel(operand: str, traits: Traits, target: Target) -> Kernel:
    """For `a` it gathers an act-order weight's columns, and for `b` it unpacks. One serves every size and epilogue."""
    return _kernel(operand, traits.dtype, traits.b_format, traits.group_size, target.arch)


@process.once
def _kernel(operand: str, dtype: str, b_format: str | None, group: int | None, arch: str) -> Kernel:
    verb = "gather" if operand == "a" else "unpack"
    traits = Problem(1, 1, 1, dtype, b_format=b_format, group_size=group).traits
    name, sizes = f"jitgemm_{verb}_{b_format}_{dtype}", Sizes(None, None, None)
    return Kernel(
        name=name,
        arch=arch,
        template=f"packing/{verb}.cu.j2",
        constants=problem_constants(traits, sizes) | {"name": name, "threads": THREADS},
        traits=traits,
        sizes=sizes,
        config=Config(),
        cluster_tile=(1, 1),
        cluster_size=1,
        threads=THREADS,
        smem_bytes=0,
        ctas_per_sm=4,
        copies=operand,
    )
