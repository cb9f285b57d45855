"""The benchmark shapes: linear layers of real models, and cases for the other dtypes and awkward strides."""

import csv
from pathlib import Path
from typing import NamedTuple

DEFAULT_SUITES = ("decode", "mid", "prefill")


class Case(NamedTuple):
    suite: str
    name: str
    m: int
    n: int
    k: int
    dtype: str | None = None  # None leaves it, and tf32, to the caller
    tf32: bool = False
    kernel: str | None = None
    activation: str | None = None
    held_sms: int = 0  # by another kernel, throughout


_BESIDE_SHAPES = ((4096, 4096, 4096), (4096, 7168, 2048), (2048, 6144, 4096), (777, 4096, 14336), (256, 8192, 3584))

_FIXED_DTYPE_CASES = (
    Case("fp64", "square", 4096, 4096, 4096, "fp64"),
    Case("tf32", "square", 4096, 4096, 4096, "fp32", tf32=True),
    Case("fp32", "square", 4096, 4096, 4096, "fp32"),
    Case("int8", "square", 4096, 4096, 4096, "int8"),
    Case("mma", "square", 4096, 4096, 4096, "bf16", kernel="mma"),
    Case("vocabulary", "gpt2.lm_head", 4096, 50257, 768, "bf16"),
    Case("vocabulary", "gpt2.lm_head", 16, 50257, 768, "bf16"),
    Case("deep", "one tile", 64, 64, 262144, "fp64"),
    *(Case("swiglu", "llama3-8b.gate_up", m, 28672, 4096, "bf16", activation="swiglu") for m in (16, 4096)),
    *(Case("beside", "20 SMs held", *shape, "bf16", held_sms=20) for shape in _BESIDE_SHAPES),
)


def suites() -> dict[str, list[Case]]:
    with Path(__file__).with_name("shapes.csv").open(encoding="utf-8", newline="") as file:
        layers = [
            Case(row["suite"], row["name"], int(row["m"]), int(row["n"]), int(row["k"])) for row in csv.DictReader(file)
        ]
    found: dict[str, list[Case]] = {}
    for case in (*layers, *_FIXED_DTYPE_CASES):
        found.setdefault(case.suite, []).append(case)
    return found
