"""Times the leading configs on thousands of drawn bf16 shapes, for fit_correction.py. Needs an H100.

    python -m tools.measure_drawn [--seconds 150]

It replaces both files in tools/timings. No drawn weight is in the benchmark suites, so those stay a fair test.
"""

import argparse
import contextlib
import functools
import itertools
import json
import lzma
import math
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jitgemm import Config, Problem
from jitgemm.bench import random_shapes
from jitgemm.bench.suites import Case, random_cases, suites
from jitgemm.dispatch.launcher import launcher_for
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.kernels.arguments import TERMS
from jitgemm.kernels.wgmma.correction import FEWEST_ROWS, FEWEST_SMS, LEAST_SIDE
from jitgemm.planning.resolve import resolve
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.operands import EXTRAS, Matrix, Operands
from jitgemm.spec.options import Options
from jitgemm.testing import timing
from jitgemm.testing.operands import RandomOperands
from tools.measure_configs import Race, compile_all, kernels_of
from tools.racing import TARGET
from tools.timed_races import BENCHMARKED, DRAWN

# Every race takes its operands from this problem's.
POOL = Problem(16384, 32768, 16384)

_PLAIN = Options(dynamic="mnk")
_MOST_RACES = 6000
_ROUNDS, _TURN_US, _ROUND_US = 3, 200, 9000
_FEWEST, _MOST, _DOUBTED_WITHIN = 16, 36, 1.3

# Capturing a race takes longer than running it, so several processes take turns on the GPU.
_PROCESSES = 8
_MOST_LOADING_SECONDS = 300


def races(count: int, seed: int) -> list[Race]:
    """Most are plain calls. The others have constant weights or a cap."""
    rng, found = random.Random(seed), list[Race]()
    benchmarked = {(each.n, each.k) for each in (*random_shapes.weights(), *itertools.chain(*suites().values()))}

    def size(low: int, high: int, units: tuple[int, ...]) -> int:
        unit = rng.choice(units)
        return unit * math.ceil(low * (high / low) ** rng.random() / unit)

    while len(found) < count:
        m = size(FEWEST_ROWS, rng.choice((2048, 4096, 16384)), (1, 1, 1, 1, 1, 32, 128))
        n = size(LEAST_SIDE, rng.choice((16384, 32768, 32768, 160000)), (64, 128, 128, 256, 256, 512, 1024))
        k = size(LEAST_SIDE, rng.choice((8192, 16384, 32768)), (32, 64, 128, 128, 256, 256, 512, 512, 1024, 1024))
        if _fits(m, n, k) and m * n * k < rng.choice((1e11, 1e11, 8e11)) and (n, k) not in benchmarked:
            others = replace(_PLAIN, constant_b=True), replace(_PLAIN, sm_count=rng.randint(FEWEST_SMS, 131))
            options = rng.choices((_PLAIN, *others), (76, 12, 12))[0]
            found.append(Race(Case("drawn", "", m, n, k, "bf16"), options))
    return found


def benchmarked_races() -> list[Race]:
    """The suites' shapes above 128 rows, for judging the correction."""
    cases = *suites()["mid"], *suites()["prefill"], *random_cases(0), *random_cases(31)
    kept = (case for case in cases if case.m >= FEWEST_ROWS and _fits(case.m, case.n, case.k))
    return [Race(case._replace(dtype="bf16"), _PLAIN) for case in kept]


def _fits(m: int, n: int, k: int) -> bool:
    return m * k <= POOL.m * POOL.k and n * k <= POOL.n * POOL.k and m * n <= POOL.m * POOL.n


def contenders(race: Race) -> list[Config]:
    """The favourites, and a sample of those that the model may be wrong about. A suite's shape gets more favourites."""
    times = race.search_space.microseconds([race.workload])[:, 0]
    count = max(_FEWEST, min(_MOST, int(_ROUND_US / times.min())))
    ranked, favourites = times.argsort(kind="stable").tolist(), count * 2 // 5
    if race.case.suite != "drawn":
        return [race.search_space.config(index) for index in ranked[: 2 * count]]
    doubted = [index for index in ranked[favourites : 4 * count] if times[index] < _DOUBTED_WITHIN * times.min()]
    doubted = random.Random(sum(race.workload)).sample(doubted, min(len(doubted), count - favourites))
    return [race.search_space.config(index) for index in ranked[:favourites] + doubted]


@contextlib.contextmanager
def _alone(lock: Any) -> Iterator[None]:
    with lock:
        yield
        driver.call("cuCtxSynchronize")


def measure(race: Race, configs: list[Config], pool: RandomOperands, lock: Any) -> dict[str, object]:
    m, n, k, *_ = race.workload
    a, b, out = (pool.arrays[name].memory for name in ("a", "b", "out"))
    shapes = {"a": (m, k, 0, k, 1), "b": (k, n, 0, 1, k), "out": (m, n, 0, n, 1)}
    matrices = Operands(**{name: Matrix("bf16", 1, *shape) for name, shape in shapes.items()})
    terms, copies = TERMS.pack(0, 1.0, 0.0, *[0] * len(EXTRAS)), b.shape[0] // (2 * n * k)
    rough_us = float(race.search_space.microseconds([race.workload]).min())
    calls = max(round(_TURN_US / rough_us), 1 + (rough_us < 2 * _TURN_US))

    # Each contender reads weights of its own, which the others' have pushed out of the L2 by its next turn.
    def call(launcher: Any, first_copy: int, copy: int, stream: int) -> None:
        launcher.launch(a.pointer, b.pointer + (first_copy + copy) % copies * 2 * n * k, out.pointer, terms, stream)

    field = {}
    for place, config in enumerate(configs):
        (launch,) = resolve(race.problem, TARGET, replace(race.options, config=config))
        field[config] = functools.partial(call, launcher_for(launch, matrices, 0), place * calls)
    times = timing.race(field, calls, calls, _ROUNDS, _alone(lock))
    return {"workload": race.workload, "configs": [[chosen_fields(each), round(times[each], 3)] for each in configs]}


def work(share: dict[Race, list[Config]], output: Path, seconds: float, lock: Any, ready: Any) -> None:
    with driver.on_device(0), output.open("ab", buffering=0) as file:
        for kernel in kernels_of(share):
            modules.load(kernel.function, 0)
        pool = RandomOperands(POOL, 0, (1, 1, 1))
        ready.wait()  # another process's loading would disturb a race
        deadline = time.monotonic() + seconds
        for race, configs in share.items():
            if time.monotonic() >= deadline:
                break
            file.write(json.dumps(measure(race, configs, pool, lock)).encode() + b"\n")


def measure_all(chosen: list[Race], seconds: float) -> bytes:
    """A line for each race that there was time for."""
    fields = {race: contenders(race) for race in chosen}
    compile_all(fields)
    context, items = multiprocessing.get_context("spawn"), list(fields.items())
    shares = [dict(items[first::_PROCESSES]) for first in range(_PROCESSES)]
    with tempfile.NamedTemporaryFile() as file:
        shared = Path(file.name), seconds, context.Lock(), context.Barrier(_PROCESSES, timeout=_MOST_LOADING_SECONDS)
        workers = [context.Process(target=work, args=(share, *shared)) for share in shares]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise SystemExit("a process failed, so its file in tools/timings was not replaced")
        return file.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150, help="of racing, at most, for each of the two files")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for path, chosen in ((BENCHMARKED, benchmarked_races()), (DRAWN, races(_MOST_RACES, arguments.seed))):
        path.write_bytes(lzma.compress(measure_all(chosen, arguments.seconds)))


if __name__ == "__main__":
    main()
