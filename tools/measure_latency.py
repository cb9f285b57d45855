"""Times the host's side of a call: cold, from disk, and warm. Needs a GPU and torch.

python -m tools.measure_latency
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192))
MS = (1, 64, 256, 777, 4096)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def report(label: str, times: list[float]) -> None:
    print(f"{label}: median {statistics.median(times) * 1e3:.2f} ms, worst {max(times) * 1e3:.2f} ms of {len(times)}")


def first_calls(label: str) -> None:
    """Each call here needs a kernel that the process has not loaded."""
    import torch

    import jitgemm

    def first_call(m: int, n: int, k: int) -> float | None:
        x, weight = (torch.ones(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
        torch.cuda.synchronize()
        before = jitgemm.stats()
        time = seconds(lambda: jitgemm.linear(x, weight, out=out))
        return time if jitgemm.stats() != before else None

    print(f"{label}, the first in a process, with its imports: {first_call(16, 3072, 2048) * 1e3:.0f} ms")
    times = [[first_call(m, n, k) for m in MS] for n, k in WEIGHTS]
    report(f"{label}, with planning for a new weight", [row[0] for row in times if row[0]])
    report(f"{label}, for a weight seen before", [time for row in times for time in row[1:] if time])


def warm_calls() -> None:
    import torch

    import jitgemm

    def array(*shape: int) -> torch.Tensor:
        return torch.ones(shape, device="cuda", dtype=torch.bfloat16)

    sets = [(array(16, 256), array(256, 256).T, array(16, 256)) for _ in range(64)]
    plan = jitgemm.plan(jitgemm.Problem(16, 256, 256))
    calls = {
        "torch.mm(a, b, out=out)": lambda a, b, out: torch.mm(a, b, out=out),
        "jitgemm.gemm(a, b, out=out)": lambda a, b, out: jitgemm.gemm(a, b, out=out),
        "plan(a, b, out)": lambda a, b, out: plan(a, b, out),
        "torch.mm(a, b)": lambda a, b, out: torch.mm(a, b),
        "jitgemm.gemm(a, b)": lambda a, b, out: jitgemm.gemm(a, b),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(200):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for arrays in sets:
                call(*arrays)
            times[name].append((time.perf_counter() - start) / len(sets))
    for name, samples in times.items():
        print(f"warm {name}: {statistics.median(samples) * 1e6:.1f} us")


def planning() -> None:
    import numpy  # noqa: F401

    import jitgemm

    def plan(*sizes: int) -> float:
        return seconds(lambda: jitgemm.plan(jitgemm.Problem(*sizes), target="h100"))

    print(f"planning, the first in a process: {plan(16, 3072, 2048) * 1e3:.0f} ms")
    report("planning a new weight", [plan(16, n, k) for n, k in WEIGHTS])
    report("planning a new M", [plan(m, *WEIGHTS[0]) for m in range(17, 5000, 50)])


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for step in ("first_calls('compile')", "first_calls('disk hit')", "warm_calls()", "planning()"):
            command = [sys.executable, "-c", f"from tools.measure_latency import *; {step}"]
            subprocess.run(command, env=os.environ | {"JITGEMM_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
