"""Compile, cache, launch and check one layer, and show what each step costs."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import jitgemm
from jitgemm import process
from jitgemm.arrays.host import download, upload
from jitgemm.cli import output
from jitgemm.gpu import driver
from jitgemm.jit import toolchain
from jitgemm.jit.cache.fetch import fetch
from jitgemm.jit.cache.folder import Folder
from jitgemm.kernels.family import Kernel
from jitgemm.planning.resolve import resolve
from jitgemm.process import Process
from jitgemm.settings import cache_root
from jitgemm.spec.config import brief
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS

_PROBLEM = jitgemm.Problem(16, 3072, 2048, "fp16", bias_dtype="fp16")
_WARM_CALLS = 200
_MEANINGS = {"compiled": "rendered and compiled", "disk": "read from the disk cache", "memory": "already loaded"}


def run(arguments: argparse.Namespace) -> int:
    gpu, why_not = _usable_gpu()
    target = gpu.target if gpu else CARDS["h100"]
    (launch,) = resolve(_PROBLEM, target, Options())
    root = cache_root()
    if root:
        Folder(root).discard(launch.kernel.build.key)  # so that the cold call is cold on a second run too
    steps, correct = _launch(gpu) if gpu else (_only_compile(launch.kernel), None)

    if arguments.json:
        facts: dict[str, Any] = {
            "gpu": gpu and gpu.name,
            "target": str(target),
            "config": chosen_fields(launch.kernel.config),
        }
        facts |= {"nvrtc": toolchain.load().version, "cache": root and str(root)}
        output.print_json(facts | {"steps": steps, "launched": gpu is not None, "correct": correct})
    else:
        print(
            f"Layer:  x[{_PROBLEM.m}, {_PROBLEM.k}] @ weight[{_PROBLEM.n}, {_PROBLEM.k}].T + bias, in {_PROBLEM.dtype}"
        )
        print(f"Target: {gpu.name if gpu else 'an H100'} ({target}), compiled with NVRTC {toolchain.load().version}")
        print(f"Kernel: {brief(launch.kernel.config)}")
        print(f"Cache:  {root or 'none'}\n")
        rows = [(step["name"], _duration(step["seconds"]), _MEANINGS[step["source"]]) for step in steps]
        output.print_table(("Call", "Host time", "The kernel was"), rows, numeric=(1,))
        if not gpu:
            print(f"\nNothing was launched and no result was checked: {why_not}.")
        else:
            print("\nThe result matches NumPy's exactly." if correct else "\nThe result is WRONG. Please report this.")
    return 1 if correct is False else 0


def _usable_gpu() -> tuple[driver.Device | None, str]:
    try:
        device = driver.device(0)
    except jitgemm.DriverError:
        return None, "this machine has no usable NVIDIA GPU"
    try:
        resolve(_PROBLEM, device.target, Options())
    except jitgemm.UnsupportedError as error:
        return None, f"this machine has a {device.name}, and {error}"
    return device, ""


def _only_compile(kernel: Kernel) -> list[dict[str, Any]]:
    return [_timed(name, lambda: fetch(kernel.build)) for name in ("cold", "disk")]


def _launch(gpu: driver.Device) -> tuple[list[dict[str, Any]], bool]:
    # Small integers add up exactly in any order, so the check needs no tolerance.
    m, n, k = _PROBLEM.m, _PROBLEM.n, _PROBLEM.k
    x, weight, bias = (
        np.random.default_rng(0).integers(-2, 3, size).astype(np.float32) for size in ((m, k), (n, k), n)
    )
    expected = (x @ weight.T + bias).astype(np.float16)
    inputs = [upload(array.astype(np.float16), gpu.ordinal) for array in (x, weight, bias)]
    outputs = [upload(np.full((m, n), np.nan, np.float16), gpu.ordinal) for _ in range(3)]

    def call_into(out: jitgemm.Array) -> Callable[[], object]:
        return lambda: jitgemm.linear(*inputs, out=out, stream=0)

    with driver.on_device(gpu.ordinal):
        steps = [_timed("cold", call_into(outputs[0]))]
        process.current = Process()  # as a new process would be
        steps.append(_timed("disk", call_into(outputs[1])))
        warm = [_timed("warm", call_into(outputs[2])) for _ in range(_WARM_CALLS)]
    steps.append(warm[-1] | {"seconds": statistics.median(step["seconds"] for step in warm)})
    return steps, all(np.array_equal(download(out), expected) for out in outputs)


def _timed(name: str, action: Callable[[], object]) -> dict[str, Any]:
    """Labels a step by what the counters say happened."""
    before, start = jitgemm.stats(), time.perf_counter()
    action()
    seconds, after = time.perf_counter() - start, jitgemm.stats()
    source = (
        "compiled" if after.compiles > before.compiles else "disk" if after.disk_hits > before.disk_hits else "memory"
    )
    return {"name": name, "seconds": seconds, "source": source}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} us"
