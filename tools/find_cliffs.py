"""Lists the random suite's weights and Ms at which the cost model expects jitgemm to be slow. Needs no GPU.

    python -m tools.find_cliffs [--top 10] [--layer TEXT] [--every-m]

A shape that is far behind the search space's best config needs a better kernel set. One that is far behind the
roofline needs a better kernel. These are estimates, so the tool ends with the command that races the shapes.
"""

import argparse
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitgemm.bench.random_shapes import MOST_ROWS, Weight, weights
from jitgemm.cli import output
from jitgemm.kernels import wgmma
from jitgemm.planning.families import search_space_of
from jitgemm.planning.resolve import kernels_for, workload_of
from jitgemm.planning.roofline import LATENCY_US, SHARE_OF_PEAK, roofline
from jitgemm.spec.config import Config
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import CARDS

TARGET = CARDS["h100"]

# Time rises in steps, where M needs another row of tiles. So a cliff is worst one row past a multiple of a tile.
PAST_TILES = (*range(1, 513, 8), *range(513, 2049, 16), *range(2049, MOST_ROWS, 64))

_WORKLOADS_AT_A_TIME = 64  # whose estimates for every config then stay in the CPU's cache


class Estimate(NamedTuple):
    weight: Weight
    m: int
    us: float  # of the kernel set's choice
    best_us: float  # of any config
    smooth_us: float

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.weight.n}x{self.weight.k}"


MEASURES = {
    "the best config": lambda each: each.best_us / each.us,
    "a smooth roofline": lambda each: each.smooth_us / each.us,
}


def smooth_us(problem: Problem) -> float:
    """The corner is rounded, since no kernel reaches both peaks at once."""
    roof = roofline(problem, TARGET, TARGET.sm_count)
    assert roof
    return LATENCY_US + math.sqrt(math.hypot(roof.memory_us**2, roof.arithmetic_us**2)) / SHARE_OF_PEAK


def estimates(weight: Weight, ms: Iterable[int]) -> list[Estimate]:
    """In bf16, for those of `ms` that the random suite can draw with this weight."""
    problems = [Problem(m, weight.n, weight.k, "bf16") for m in ms if m <= weight.most_rows]
    workloads = [workload_of(problem, TARGET, Options()) for problem in problems]
    kernels = kernels_for(problems[0], TARGET, Options())
    space = search_space_of(wgmma, problems[0].traits, TARGET, Config())
    batches = (workloads[at : at + _WORKLOADS_AT_A_TIME] for at in range(0, len(workloads), _WORKLOADS_AT_A_TIME))
    bests = [us for batch in batches for us in space.microseconds(batch).min(axis=0).tolist()]
    return [
        Estimate(weight, problem.m, kernels.microseconds(workload), best, smooth_us(problem))
        for problem, workload, best in zip(problems, workloads, bests, strict=True)
    ]


def cliffs(by_weight: Iterable[Sequence[Estimate]], top: int) -> dict[str, list[Estimate]]:
    """The worst by each measure. A weight gives only its worst M, or one cliff's neighbours would fill a list."""
    lowest = [{name: min(of_weight, key=measure) for name, measure in MEASURES.items()} for of_weight in by_weight]
    return {name: sorted((each[name] for each in lowest), key=measure)[:top] for name, measure in MEASURES.items()}


def print_cliffs(found: dict[str, list[Estimate]]) -> None:
    for name, worst in found.items():
        print(f"The worst against {name}. A speed-up is its estimated time over the kernel set's.\n")
        rows = [
            (each.weight.name, each.shape, f"{each.us:.1f}", *(f"{measure(each):.3f}" for measure in MEASURES.values()))
            for each in worst
        ]
        headings = ("Layer", "MxNxK", "Estimate, us", *(f"Over {each}" for each in MEASURES))
        output.print_table(headings, rows, range(1, len(headings)))
        print()
    shapes = dict.fromkeys(each.shape for worst in found.values() for each in worst)
    print("jitgemm bench", *(f"--shape {shape}" for shape in shapes))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--top", type=int, default=10, help="shapes in each list (default: 10)")
    parser.add_argument("--layer", default="", metavar="TEXT", help="only the layers whose name holds this")
    parser.add_argument("--every-m", action="store_true", help="not only one row past each tile; 40 times as slow")
    arguments = parser.parse_args(argv)
    if arguments.top < 1:
        parser.error("--top must be at least 1")
    if not (chosen := [weight for weight in weights() if arguments.layer in weight.name]):
        parser.error(f"no layer's name holds {arguments.layer!r}")
    ms = range(1, MOST_ROWS + 1) if arguments.every_m else PAST_TILES
    by_weight = output.with_progress((estimates(weight, ms) for weight in chosen), len(chosen), "estimating")
    print_cliffs(cliffs(by_weight, arguments.top))


if __name__ == "__main__":
    main()
