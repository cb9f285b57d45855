"""The programs that make a packed weight and read it back. All weights of one format and group size share them."""

from jitgemm.jit.build import Build
from jitgemm.packing.packer import packing_program, unpacking_program
from jitgemm.spec.problem import Problem


def round_trip_builds(problem: Problem, arch: str) -> list[Build]:
    """For `pack`, `update` and `unpack`."""
    if not (blocks := problem.blocks):
        return []
    steps = ("values",) if blocks.format == "lossless" else ("scales", "values")
    programs = (*(packing_program(blocks, step) for step in steps), unpacking_program(blocks, "fp32"))
    return [program.build_for(arch) for program in programs]


def packer_builds(problem: Problem, arch: str) -> list[Build]:
    """Also for `from_checkpoint`, and for the input's gradient, which unpacks to the activations' dtype."""
    if not (blocks := problem.blocks):
        return []
    others = [] if blocks.format == "lossless" else [packing_program(blocks, "codes")]
    others.append(unpacking_program(blocks, problem.dtype))
    return round_trip_builds(problem, arch) + [program.build_for(arch) for program in others]
