"""Times the leading configs on thousands of drawn shapes, for fit_correction.py. Needs an H100.

    python -m tools.measure_drawn [--network 16-bit|fp8] [--seconds 150]

It replaces the files in tools/timings. No drawn weight is in the benchmark suites, so those stay a fair test.
"""

import argparse
import contextlib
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

from jitgemm import Config
from jitgemm.bench import random_shapes
from jitgemm.bench.suites import Case, random_cases, suites
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.kernels.wgmma.correction import FEWEST_SMS, FP8, LEAST_SIDE, NETWORKS, SIXTEEN_BIT, Network
from jitgemm.planning.resolve import resolve
from jitgemm.spec.options import Options
from jitgemm.spec.request import request_for_call
from jitgemm.testing import timing
from jitgemm.tuning.tuner import operands_for
from tools.measure_configs import Race, compile_all, kernels_of, record
from tools.racing import TARGET
from tools.timed_races import BENCHMARKED, DRAWN, timings_of

# A network's races take these in turn. Scales by tensor have the same main loop as those by row.
_KINDS: dict[Network, list[dict[str, Any]]] = {
    SIXTEEN_BIT: [{"dtype": "bf16"}],
    FP8: [{"dtype": "e4m3", "scaling": scaling} for scaling in ("row", "block")],
}

_PLAIN = Options(dynamic="mnk")
_MOST_RACES = 6000
_MOST_ELEMENTS = 1 << 29  # of b and of the result; a has half as many
_ROUNDS, _TURN_US, _ROUND_US = 3, 200, 9000
_FEWEST, _MOST, _DOUBTED_WITHIN = 16, 36, 1.3

# Capturing a race takes longer than running it, so several processes take turns on the GPU.
_PROCESSES = 8
_MOST_LOADING_SECONDS = 300


def races(network: Network, count: int, seed: int) -> list[Race]:
    """Most are plain calls. The others have constant weights or a cap."""
    rng, kinds, found = random.Random(seed), itertools.cycle(_KINDS[network]), list[Race]()
    benchmarked = {(each.n, each.k) for each in (*random_shapes.weights(), *itertools.chain(*suites().values()))}

    def size(low: int, high: int, units: tuple[int, ...]) -> int:
        unit = rng.choice(units)
        return unit * math.ceil(low * (high / low) ** rng.random() / unit)

    while len(found) < count:
        m = size(network.fewest_rows, rng.choice((2048, 4096, 16384)), (1, 1, 1, 1, 1, 32, 128))
        n = size(LEAST_SIDE, rng.choice((16384, 32768, 32768, 160000)), (64, 128, 128, 256, 256, 512, 1024))
        k = size(LEAST_SIDE, rng.choice((8192, 16384, 32768)), (32, 64, 128, 128, 256, 256, 512, 512, 1024, 1024))
        if _fits(m, n, k) and m * n * k < rng.choice((1e11, 1e11, 8e11)) and (n, k) not in benchmarked:
            others = replace(_PLAIN, constant_b=True), replace(_PLAIN, sm_count=rng.randint(FEWEST_SMS, 131))
            options = rng.choices((_PLAIN, *others), (76, 12, 12))[0]
            found.append(Race(Case("drawn", "", m, n, k, **next(kinds)), options))
    return found


def benchmarked_races(network: Network) -> list[Race]:
    """The suites' shapes that have enough rows, for judging the network."""
    cases = *suites()["mid"], *suites()["prefill"], *random_cases(0), *random_cases(31)
    kept = (case for case in cases if case.m >= network.fewest_rows and _fits(case.m, case.n, case.k))
    return [Race(case._replace(**kind), _PLAIN) for case, kind in zip(kept, itertools.cycle(_KINDS[network]))]


def _fits(m: int, n: int, k: int) -> bool:
    return max(2 * m * k, n * k, m * n) <= _MOST_ELEMENTS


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


def measure(race: Race, configs: list[Config], lock: Any) -> dict[str, object]:
    launches = {config: resolve(race.problem, TARGET, replace(race.options, config=config)) for config in configs}
    rough_us = float(race.search_space.microseconds([race.workload]).min())
    calls = max(round(_TURN_US / rough_us), 2)
    with _alone(lock):
        operands = operands_for(request_for_call(race.problem, race.options), launches, 0)

    # Contenders start on different copies of the weight, so few find theirs in the L2. Those of a small one run out.
    def starting_at(first_copy: int, call: timing.Contender) -> timing.Contender:
        return lambda copy, stream: call(first_copy + copy, stream)

    field = {each: starting_at(place * calls, operands.call_of(launches[each])) for place, each in enumerate(configs)}
    times = timing.race(field, calls, calls, _ROUNDS, _alone(lock))
    with _alone(lock):
        del operands, field
    return record(race, times)


def work(share: dict[Race, list[Config]], output: Path, seconds: float, lock: Any, ready: Any) -> None:
    with driver.on_device(0), output.open("ab", buffering=0) as file:
        for kernel in kernels_of(share):
            modules.load(kernel.function, 0)
        ready.wait()  # another process's loading would disturb a race
        deadline = time.monotonic() + seconds
        for race, configs in share.items():
            if time.monotonic() >= deadline:
                break
            file.write(json.dumps(measure(race, configs, lock)).encode() + b"\n")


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


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--network", choices=[each.name for each in NETWORKS], help="only this one")
    return parser


def chosen_networks(arguments: argparse.Namespace) -> list[Network]:
    return [each for each in NETWORKS if arguments.network in (None, each.name)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=150, help="of racing, at most, for each file")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for network in chosen_networks(arguments):
        both = {BENCHMARKED: benchmarked_races(network), DRAWN: races(network, _MOST_RACES, arguments.seed)}
        for shapes, chosen in both.items():
            timings_of(network, shapes).write_bytes(lzma.compress(measure_all(chosen, arguments.seconds)))


if __name__ == "__main__":
    main()
