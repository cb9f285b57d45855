"""Times many configs on many shapes, for fit_cost_model.py. Needs an H100.

    python -m tools.measure_configs times.jsonl [--kind dense|fp8|grouped|packed]

No weight here is in the benchmark suites, so those stay a fair test of the model.
"""

import argparse
import itertools
import json
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jitgemm.bench.suites import Case
from jitgemm.jit.parallel import fetch_all
from jitgemm.kernels import wgmma
from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Kernel, SearchSpace, Workload
from jitgemm.planning.demands import demands_of
from jitgemm.planning.families import search_space_of
from jitgemm.planning.kernel_set import kernel_of
from jitgemm.planning.resolve import workload_of
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from tools.racing import TARGET, race_configs

# (N, K) of layers from Qwen, Gemma, Phi, Llama-2, Mistral-Nemo, Falcon, OLMo and the GPTs, some sharded.
WEIGHTS = (
    *((4608, 3584), (18944, 3584), (3584, 18944), (9216, 3072), (3072, 8192), (5120, 5120), (5120, 1728)),
    *((1920, 5120), (27648, 5120), (2304, 768), (256, 7168), (16384, 2048), (7680, 6912), (1024, 4096)),
    *((4096, 11008), (12288, 4096), (6912, 5120), (2048, 8960), (8192, 7424), (1536, 8960)),
    *((6144, 5120), (5120, 14336), (4672, 4544), (18176, 4544), (18432, 6144)),
    *((7680, 5120), (5120, 17920), (2560, 5120), (12800, 5120), (2048, 8192)),
    *((3072, 1024), (3840, 1280), (640, 2560), (1600, 1600), (1600, 6400), (1152, 6912), (896, 4864), (50304, 1024)),
)
M_RANGES = (
    *((1, 8), (9, 16), (17, 48), (49, 64), (65, 112), (113, 128)),
    *((129, 256), (200, 256), (257, 512), (513, 1024), (1025, 2500), (2501, 6000)),
)

# (groups, N, K) of experts from Qwen3, OLMoE and Mixtral, some sharded.
EXPERTS = ((64, 1536, 2048), (16, 3072, 4096), (64, 2048, 1024), (8, 3584, 4096))
GROUP_ROWS = (3, 12, 40, 100, 300, 1100)

FP8 = {"dtype": "e4m3", "scaling": "block"}


class Race(NamedTuple):
    case: Case
    options: Options

    @property
    def problem(self) -> Problem:
        return self.case.problem()

    @property
    def workload(self) -> Workload:
        return workload_of(self.problem, TARGET, self.options)

    @property
    def search_space(self) -> SearchSpace:
        traits, wanted = demands_of(self.problem, TARGET, self.options)
        return search_space_of(wgmma, traits, TARGET, wanted)


def races(kind: str, seed: int) -> list[Race]:
    """For each weight and range of M: a plain call, and in bf16 one with constant weights or under a cap."""
    rng, plain, found = random.Random(seed), Options(dynamic="mnk"), []
    for (n, k), (low, high) in itertools.product(WEIGHTS, M_RANGES):
        first, second = (Case(kind, "", rng.choice([high, rng.randint(low, high)]), n, k, "bf16") for _ in "ab")
        capped = rng.random() < (0.25 if high <= 256 else 0.9)
        other = replace(plain, sm_count=rng.randint(100, 131)) if capped else replace(plain, constant_b=True)
        found += [Race(first._replace(**FP8), plain)] if kind == "fp8" else [Race(first, plain), Race(second, other)]
    if kind == "dense":  # narrow weights, whose unsplit configs would seldom be among the contenders
        narrow = (race for race in found if race.case.n <= 2048 and race.case.m <= 512 and race.options == plain)
        found += [Race(case, replace(plain, batch_invariant=True)) for case, _ in narrow if rng.random() < 0.5]
    if kind == "packed":  # a format for each weight in turn, and most of the races at few rows
        formats = dict(zip(WEIGHTS, itertools.cycle(("int4", "mxfp4", "lossless", "int8", "int4", "nvfp4", "e4m3"))))
        kept = (race for race in found if race.case.m <= 16 or (race.options == plain and rng.random() < 0.7))
        found = [
            Race(case._replace(b_format=formats[case.n, case.k]), replace(options, constant_b=False))
            for case, options in kept
        ]
    if kind == "grouped":
        cases = (
            Case(kind, "", m, n, k, "bf16", grouping="offsets", groups=groups)._replace(**fields)
            for (groups, n, k), m, fields in itertools.product(EXPERTS, GROUP_ROWS, ({}, FP8 | {"alignment": 128}))
        )
        found = [Race(case, replace(plain, expected_m=case.m)) for case in cases if case.groups * case.m < 30_000]
    return rng.sample(found, len(found))


def contenders(race: Race, count: int) -> list[Config]:
    """Half are the model's favourites. The others are a sample of what it may be wrong about."""
    space, workload = race.search_space, race.workload
    if workload.m > 1024 or workload.batch > 1:
        count //= 2  # these take long, and few configs come close
    times = space.microseconds([workload])[:, 0]
    ranked = times.argsort().tolist()
    doubted = [index for index in ranked[count // 2 : 3 * count] if times[index] < 1.7 * times.min()]
    doubted = random.Random(sum(workload)).sample(doubted, min(len(doubted), count // 2))
    unsplit = [index for index in ranked if space.config(index).split_k == 1][: count // 8]
    return [space.config(index) for index in dict.fromkeys(ranked[: count // 2] + unsplit + doubted)]


def kernels_of(work: dict[Race, list[Config]]) -> list[Kernel]:
    """Every size is dynamic, so that one kernel serves all shapes."""
    wanted = {each for race, configs in work.items() for each in itertools.product([race.problem.traits], configs)}
    return [kernel_of(wgmma, traits, Sizes(None, None, None), TARGET, config) for traits, config in wanted]


def compile_all(work: dict[Race, list[Config]]) -> None:
    list(fetch_all([kernel.build for kernel in kernels_of(work)]))


def record(race: Race, times: dict[Config, float]) -> dict[str, object]:
    """A line of what timed_races.py reads."""
    problem = {name: getattr(race.case, name) for name in ("dtype", "scaling", "grouping", "b_format")}
    measured = [[chosen_fields(config), round(us, 3)] for config, us in times.items()]
    return {"workload": race.workload, "problem": problem, "configs": measured}


def measure(race: Race, configs: list[Config]) -> dict[str, object]:
    rough_us = float(race.search_space.microseconds([race.workload]).min())
    return record(race, race_configs(race.problem, race.options, configs, rough_us))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="appended to, one line for each workload")
    parser.add_argument("--kind", choices=("dense", "fp8", "grouped", "packed"), default="dense")
    parser.add_argument("--configs", type=int, default=80, help="for each shape")
    parser.add_argument("--seconds", type=float, default=120, help="stop after this long; 0 only compiles")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    work = {race: contenders(race, arguments.configs) for race in races(arguments.kind, arguments.seed)}
    compile_all(work)
    deadline = time.monotonic() + arguments.seconds
    with arguments.output.open("a") as file:
        for race, configs in work.items():
            if time.monotonic() >= deadline:
                break
            print(json.dumps(measure(race, configs)), file=file, flush=True)


if __name__ == "__main__":
    main()
