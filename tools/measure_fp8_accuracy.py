"""Measures the error of FP8 sums against fp64 on the quantised values. Needs a GPU and torch."""

import argparse
from typing import Any

import jitgemm

DEPTHS = (512, 2048, 8192, 32768, 65536)
INPUTS = ("all-positive", "zero-mean")
_SIZE = 256


def errors(k: int, inputs: str, fast_accumulation: bool, kernel: str | None = None) -> tuple[float, float]:
    """The root mean square and the largest error of an fp32 result, over the exact result's root mean square."""
    import torch

    torch.manual_seed(k)
    draw = torch.rand if inputs == "all-positive" else torch.randn
    x, weight = (draw(_SIZE, k, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    # Sharing out K would shorten each sum, and so hide some of the loss.
    config = jitgemm.Config(kernel=kernel, split_k=1, stream_k=False)
    options: dict[str, Any] = {"out_dtype": "fp32", "dynamic": "mnk", "config": config}
    result = jitgemm.linear(x, weight, fast_accumulation=fast_accumulation, **options)
    exact = x.double() @ weight.double().T
    error = (result.double() - exact) / exact.square().mean().sqrt()
    return error.square().mean().sqrt().item(), error.abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", choices=("wgmma", "mma"), help="the family to measure (default: the planner's)")
    kernel = parser.parse_args().kernel
    print("| Inputs | K | Default, RMS | Default, largest | Fast, RMS | Fast, largest |\n|---|---|---|---|---|---|")
    for inputs in INPUTS:
        for k in DEPTHS:
            cells = [f"{error:.1e}" for fast in (False, True) for error in errors(k, inputs, fast, kernel)]
            print(f"| {inputs} | {k:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
