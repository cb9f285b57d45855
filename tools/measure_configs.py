"""Times many configs on many shapes, for fit_cost_model.py. Needs an H100 and torch.

    python -m tools.measure_configs times.jsonl

No weight here is in the benchmark suites, so those stay a fair test of the model.
"""

import argparse
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jitgemm
from jitgemm.cache.fetch import fetch
from jitgemm.compiler.toolchain import chosen_major
from jitgemm.kernels import wgmma
from jitgemm.kernels.family import Sizes, Workload
from jitgemm.spec.config import Config, chosen_fields
from jitgemm.spec.target import CARDS

# (N, K) of layers from Qwen2.5, Gemma, Phi-3, Llama-2, GPT-2 and DeepSeek-V3's router, some sharded.
WEIGHTS = (
    *((4608, 3584), (18944, 3584), (3584, 18944), (9216, 3072), (3072, 8192), (5120, 5120), (5120, 1728)),
    *((1920, 5120), (27648, 5120), (2304, 768), (256, 7168), (16384, 2048), (7680, 6912), (1024, 4096)),
    *((4096, 11008), (12288, 4096), (6912, 5120), (2048, 8960), (8192, 7424), (1536, 8960)),
)
M_RANGES = (
    *((1, 8), (9, 16), (17, 48), (49, 64), (65, 112), (113, 128)),
    *((129, 256), (200, 256), (257, 512), (513, 1024), (1025, 2500), (2501, 6000)),
)

TARGET = CARDS["h100"]
TRAITS = jitgemm.Problem(64, 64, 64).traits
MENU = wgmma.menu(TRAITS, TARGET, Config())


def workloads(seed: int) -> list[Workload]:
    """For each weight and range of M: a plain call, and one with constant weights or under a cap."""
    rng, found = random.Random(seed), []
    for (n, k), (low, high) in itertools.product(WEIGHTS, M_RANGES):
        plain, other = (Workload(rng.choice([high, rng.randint(low, high)]), n, k, 1, TARGET.sm_count) for _ in "ab")
        capped = rng.random() < (0.25 if high <= 256 else 0.9)
        found += [plain, other._replace(sms=rng.randint(100, 131)) if capped else other._replace(constant_b=True)]
    return rng.sample(found, len(found))


def contenders(workload: Workload, count: int) -> list[Config]:
    """Half are the model's favourites. The others are a sample of what it may be wrong about."""
    if workload.m > 1024:
        count //= 2  # these take long, and few configs come close
    times = MENU.microseconds([workload])[:, 0]
    ranked = times.argsort().tolist()
    doubted = [index for index in ranked[count // 2 : 3 * count] if times[index] < 1.7 * times.min()]
    unsplit = [index for index in ranked if MENU.config(index).split_k == 1][: count // 8]
    chosen = (
        ranked[: count // 2] + unsplit + random.Random(sum(workload)).sample(doubted, min(len(doubted), count // 2))
    )
    return [MENU.config(index) for index in dict.fromkeys(chosen)]


def compile_all(configs: set[Config]) -> None:
    """Every size is dynamic, so that one kernel serves all shapes."""
    kernels = [wgmma.kernel(TRAITS, Sizes(None, None, None), config, TARGET) for config in configs]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: fetch(kernel, chosen_major()), kernels))


def measure(workload: Workload, configs: list[Config]) -> dict[str, object]:
    import torch

    from jitgemm.tuning import timing

    m, n, k, _, sms, constant_b = workload
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)

    def ours(config: Config) -> timing.Contender:
        options = {"config": config, "sm_count": sms, "constant_b": constant_b, "dynamic": "mnk"}
        return lambda weight: jitgemm.linear(x, weight, out=out, **options)

    calls: dict[Config | None, timing.Contender] = {config: ours(config) for config in configs}
    calls[None] = lambda weight: torch.mm(x, weight.T, out=out)
    weights = timing.rotating_weights(n, k, torch.bfloat16)
    times = timing.race(calls, weights, timing.roofline_us(m, n, k), rounds=3, turn_us=400)
    measured = [[chosen_fields(config), round(times[config], 3)] for config in configs]
    return {"workload": workload, "cublas": round(times[None], 3), "configs": measured}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="appended to, one line for each workload")
    parser.add_argument("--configs", type=int, default=80, help="for each shape")
    parser.add_argument("--seconds", type=float, default=120, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    work = {workload: contenders(workload, arguments.configs) for workload in workloads(arguments.seed)}
    compile_all({config for configs in work.values() for config in configs})
    deadline = time.monotonic() + arguments.seconds
    with arguments.output.open("a") as file:
        for workload, configs in work.items():
            if time.monotonic() > deadline:
                break
            print(json.dumps(measure(workload, configs)), file=file, flush=True)


if __name__ == "__main__":
    main()
