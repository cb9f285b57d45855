"""The benchmark shapes: linear layers of real models, and cases for other dtypes, scales, groups and odd strides."""

import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.bench import random_shapes
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.formats import SCALINGS
from jitgemm.spec.packing import PACKED_FORMATS
from jitgemm.spec.problem import Problem
from jitgemm.spec.quantising import RESULT_CODES
from jitgemm.spec.window import Pair
from jitgemm.testing.groups import uneven_shares, vector_for
from jitgemm.workloads.convolutions import Convolution

DEFAULT_SUITES = ("decode", "mid", "prefill")
RANDOM = "random"

_MASKED_ROWS = 4096

_PACKED_MS = (1, 16, 64, 256, 4096)
_QUANTISED_PEERS = ("Marlin", "Machete", "Humming")

# The format, the kernel, the Ms and the peers. Each has the weights of the decode suite.
_PACKED_SUITES = {
    **{f"packed-{format}": (format, None, _PACKED_MS, ("cuBLAS",)) for format in PACKED_FORMATS},
    "int4-peers": ("int4", None, _PACKED_MS, _QUANTISED_PEERS),
    "mxfp4-peers": ("mxfp4", None, _PACKED_MS, _QUANTISED_PEERS),
    "int4-mma": ("int4", "mma", (1, 16), ("Marlin",)),
}
PACKED_PEERS = {suite: peers for suite, (*_, peers) in _PACKED_SUITES.items()}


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
    scaling: str | None = None
    grouping: str | None = None  # with one, `m` is the rows that a group has on average
    groups: int = 1
    alignment: int = 1  # of each group's first row
    convolution: Convolution | None = None
    b_format: str | None = None
    operands: str | None = None
    quantize_a: bool = False  # into e4m3
    quantize_out: bool = False
    measures: str = "gemm"  # or "quantize", which has no N, or "host" for a warm call's time on the CPU
    top_k: int = 0  # for a whole expert layer, of `m` tokens and `groups` experts
    is_skewed: bool = False  # its routing
    has_biases: bool = False

    @classmethod
    def of_convolution(cls, suite: str, name: str, layer: Convolution, dtype: str | None = None) -> "Case":
        problem = layer.problem("fp16")
        return cls(suite, name, problem.m, problem.n, problem.k, dtype, convolution=layer)

    @property
    def is_fused(self) -> bool:
        """Whether it is raced against unfused ways, and against jitgemm's plain GEMM."""
        return self.suite in ("epilogues", "quantize-a", "quantize-out")

    @property
    def is_raced_again(self) -> bool:
        """Whether a loss is checked by a longer race. These shapes are judged one by one, and not by their mean."""
        return self.suite in (RANDOM, "custom") and not self.convolution

    @property
    def sizes(self) -> list[int]:
        """The rows of each group: uneven, and the same in every run."""
        shares = uneven_shares(self.groups, seed=self.groups * self.m) if self.grouping else [1.0]
        return [round(self.m * share) for share in shares]

    @property
    def flops(self) -> int:
        return 3 * self.m * self.top_k * self.n * self.k if self.top_k else 2 * sum(self.sizes) * self.n * self.k

    @property
    def vector(self) -> list[int]:
        return vector_for(self.grouping, self.sizes, self.alignment)

    def problem(self, dtype: str = "bf16", tf32: bool = False) -> Problem:
        """The arguments are for a case that fixes no dtype."""
        dtype, tf32 = (self.dtype, self.tf32) if self.dtype else (dtype, tf32)
        if self.convolution:
            return self.convolution.problem(dtype, tf32=tf32)
        terms: dict[str, Any] = {"activation": self.activation, "scaling": self.scaling, "grouping": self.grouping}
        m = _MASKED_ROWS if self.grouping == "counts" else sum(size + -size % self.alignment for size in self.sizes)
        terms |= {"operands": self.operands, "quantize_out": self.quantize_out}
        terms |= {"quantize_a": True, "b_dtype": RESULT_CODES} if self.quantize_a else {}
        terms |= dict.fromkeys(("bias_dtype", "down_bias_dtype") * self.has_biases, dtype) | {
            "top_k": self.top_k or None
        }
        n = self.n or 16  # a GEMM that needs the same quantiser
        return Problem(m, n, self.k, dtype, tf32=tf32, batch=self.groups, b_format=self.b_format, **terms)


_GATED = [name for name, epilogue in EPILOGUES.items() if epilogue.gated]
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
    *(Case(name, "llama3-8b.gate_up", m, 28672, 4096, "bf16", activation=name) for name in _GATED for m in (16, 4096)),
    *(Case("beside", "20 SMs held", *shape, "bf16", held_sms=20) for shape in _BESIDE_SHAPES),
)

_DEEP_GEMM_WEIGHTS = ((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))

# Groups, rows in each, N and K.
_BF16_GROUPS = ((32, 16, 4096, 2048), (32, 512, 4096, 2048), (32, 192, 7168, 3072), (8, 4096, 4096, 4096))
_FP8_GROUPS = {
    ("contiguous", "indices", 128): ((4, 8192, 7168, 3072), (8, 4096, 4096, 2048)),
    ("prefix sums", "offsets", 128): ((8, 4096, 4096, 4096), (32, 192, 4096, 2048)),
    ("masked", "counts", 1): ((32, 192, 6144, 7168), (6, 1024, 7168, 3072), (32, 20, 4096, 4096), (6, 20, 4096, 2048)),
}

_SCALED_AND_GROUPED_CASES = (
    *(
        Case(suite, "deepseek-v3", m, *weight, "e4m3", scaling="block")
        for suite, ms in (("fp8-block-decode", (1, 128)), ("fp8-block-prefill", (4096,)))
        for weight in _DEEP_GEMM_WEIGHTS
        for m in ms
    ),
    *(
        Case(f"fp8-{scaling}", "deepseek-v3", m, 4096, 7168, "e4m3", scaling=scaling)
        for scaling in ("tensor", "row")
        for m in (16, 128, 4096)
    ),
    *(Case("grouped-bf16", "offsets", m, n, k, "bf16", grouping="offsets", groups=g) for g, m, n, k in _BF16_GROUPS),
    *(
        Case("grouped-fp8", name, m, n, k, "e4m3", scaling="block", grouping=grouping, groups=g, alignment=alignment)
        for (name, grouping, alignment), shapes in _FP8_GROUPS.items()
        for g, m, n, k in shapes
    ),
)

_RESIDUAL = {
    "activation": "plain(y, gain, residual): gain * y + residual",
    "operands": "gain=column:bf16,residual=element:bf16",
}
_CLAMPED = "gate = clamp(gate, max=limit); gate * sigmoid(1.702 * gate) * (clamp(up, -limit, limit) + 1)"

# Each has its torch form in fused_peers.py.
_EPILOGUES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "GeGLU": (28672, 4096, {"activation": "geglu"}),
    "soft-cap": (4096, 4096, {"activation": "plain(y, limit=30): limit * tanh(y / limit)"}),
    "clamped SwiGLU": (5760, 2880, {"activation": f"interleaved(gate, up, limit=7): {_CLAMPED}"}),
    "gain and residual": (4096, 4096, _RESIDUAL),
}

_FUSED_CASES = (
    *(Case("epilogues", name, m, n, k, "bf16", **how) for name, (n, k, how) in _EPILOGUES.items() for m in (16, 4096)),
    *(Case("quantize-a", "block", m, 4096, 4096, "bf16", scaling="block", quantize_a=True) for m in (16, 256, 4096)),
    *(
        Case("quantize-out", "SwiGLU", m, 28672, 4096, "e4m3", activation="swiglu", scaling="block", quantize_out=True)
        for m in (16, 4096)
    ),
    *(
        Case("quantize", scaling, 4096, 0, 7168, "bf16", scaling=scaling, quantize_a=True, measures="quantize")
        for scaling in SCALINGS
    ),
    Case("host-time", "gain and residual", 16, 256, 256, "bf16", measures="host", **_RESIDUAL),  # type: ignore[arg-type]
)


# The hidden size, an expert's width, the experts and top_k. DeepSeek-V3's are one of eight tensor-parallel ranks'.
_LAYERS = {
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "deepseek-v3": (7168, 256, 256, 8),
}
_LAYER_WEIGHTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"scaling": "block", "quantize_a": True},
    **{format: {"b_format": format} for format in ("lossless", "int4", "mxfp4")},
}


def _layer_cases() -> Iterator[Case]:
    for (kind, how), (name, (hidden, width, experts, top_k)) in product(_LAYER_WEIGHTS.items(), _LAYERS.items()):
        case = Case(
            f"moe-{kind}", name, 1, 2 * width, hidden, "bf16", activation="swiglu", groups=experts, top_k=top_k, **how
        )
        if name.startswith("gpt-oss"):
            case = case._replace(has_biases=True, **_EPILOGUES["clamped SwiGLU"][2])
        for tokens, is_skewed in product((1, 16, 256, 4096)[: 3 if kind == "lossless" else 4], (False, True)):
            yield case._replace(m=tokens, is_skewed=is_skewed)


def _same(batch: int, image: Pair, channels: int, filters: int, size: int, stride: int = 1) -> Convolution:
    return Convolution((batch, *image, channels), (filters, size, size, channels), stride, size // 2)


def _resnet50(batch: int) -> dict[str, Convolution]:
    """Each distinct layer of torchvision's, under the name of its first use."""
    found = {_same(batch, (224, 224), 3, 64, 7, 2): "conv1"}
    side, channels = 56, 64
    for number, (width, first_stride) in enumerate(((64, 1), (128, 2), (256, 2), (512, 2)), 1):
        for block, stride in enumerate((first_stride, 1)):
            before, after = (side, side), (side // stride, side // stride)
            layers = {
                "conv1": _same(batch, before, channels, width, 1),
                "conv2": _same(batch, before, width, width, 3, stride),
                "conv3": _same(batch, after, width, 4 * width, 1),
            }
            if not block:
                layers["downsample"] = _same(batch, before, channels, 4 * width, 1, stride)
            for name, layer in layers.items():
                found.setdefault(layer, f"layer{number}.{block}.{name}")
            side, channels = after[0], 4 * width
    return {name: layer for layer, name in found.items()}


_CONVOLUTIONS = {
    "few-channels": {
        "540p 16 to 16": _same(1, (540, 960), 16, 16, 3),
        "540p 3 to 32": _same(1, (540, 960), 3, 32, 3),
        "540p 32 to 32": _same(1, (540, 960), 32, 32, 3),
        "540p 16 to 32, stride 2": _same(1, (540, 960), 16, 32, 3, 2),
        "360p 8 to 24, 5x5": _same(1, (360, 640), 8, 24, 5),
    },
    "resnet50": _resnet50(batch=32),
}


def random_cases(seed: int = 0) -> list[Case]:
    return [Case(RANDOM, name, m, n, k) for m, (name, n, k) in random_shapes.drawn(seed)]


def suites() -> dict[str, list[Case]]:
    with Path(__file__).with_name("shapes.csv").open(encoding="utf-8", newline="") as file:
        layers = [
            Case(row["suite"], row["name"], int(row["m"]), int(row["n"]), int(row["k"])) for row in csv.DictReader(file)
        ]
    found: dict[str, list[Case]] = {}
    for case in (
        *layers,
        *random_cases(),
        *_FIXED_DTYPE_CASES,
        *_SCALED_AND_GROUPED_CASES,
        *_FUSED_CASES,
        *_layer_cases(),
    ):
        found.setdefault(case.suite, []).append(case)
    for suite, named in _CONVOLUTIONS.items():
        found[suite] = [Case.of_convolution(suite, name, layer, "fp16") for name, layer in named.items()]
    weights = dict.fromkeys((case.name, case.n, case.k) for case in found["decode"])
    for suite, (format, kernel, ms, _) in _PACKED_SUITES.items():
        found[suite] = [
            Case(suite, name, m, n, k, "bf16", kernel=kernel, b_format=format) for name, n, k in weights for m in ms
        ]
    return found
