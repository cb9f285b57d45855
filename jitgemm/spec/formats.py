"""The tables of element types, of the formats that `a` and `b` may have, and of their scales."""

from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.basics import ceil_div
from jitgemm.text import clipped

Shape = tuple[int, ...]


class DType(NamedTuple):
    name: str
    bytes: int
    long_name: str  # as torch and NumPy spell it
    ptx: str

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    @property
    def typestr(self) -> str:
        """As the array interfaces spell it. They have no bf16, which comes out as fp16, and no FP8."""
        return f"{'<' if self.bytes > 1 else '|'}{'i' if self.is_integer else 'f'}{self.bytes}"


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bf16", 2, "bfloat16", "bf16"),
        DType("fp16", 2, "float16", "f16"),
        DType("fp32", 4, "float32", "f32"),
        DType("fp64", 8, "float64", "f64"),
        DType("e4m3", 1, "float8_e4m3fn", "e4m3"),
        DType("e5m2", 1, "float8_e5m2", "e5m2"),
        DType("int8", 1, "int8", "s8"),
        DType("int32", 4, "int32", "s32"),
        DType("int64", 8, "int64", "s64"),
    )
}

_SPELLINGS = {"half": "fp16", "f16": "fp16", "f32": "fp32", "f64": "fp64", "double": "fp64"} | {
    spelling: dtype.name for dtype in DTYPES.values() for spelling in (dtype.name, dtype.long_name)
}

FP8 = ("e4m3", "e5m2")
_UP_TO_FP32 = ("bf16", "fp16", "fp32")

# For each dtype that an epilogue computes in, those that c and the bias may have.
TERM_DTYPES = {"fp32": _UP_TO_FP32, "fp64": ("fp64", *_UP_TO_FP32), "int32": ("int32",)}

# A block scale covers this much of K, and of b's N. FP8 sums are promoted to fp32 at the same interval.
SCALE_BLOCK = 128


class Format(NamedTuple):
    """A way to store `a` and `b`."""

    ptx: str  # the type that the tensor cores read it as
    sums: str  # the dtype that products are added up in
    results: tuple[str, ...]  # the dtypes that the result may have; the first is the default
    scalings: tuple[str, ...] = ("tensor", "row")
    convolves: bool = False


FORMATS = {
    "bf16": Format("bf16", "fp32", _UP_TO_FP32, convolves=True),
    "fp16": Format("f16", "fp32", ("fp16", "bf16", "fp32"), convolves=True),
    "fp32": Format("tf32", "fp32", ("fp32", "bf16", "fp16"), convolves=True),
    "fp64": Format("f64", "fp64", ("fp64",), scalings=()),
    "int8": Format("s8", "int32", ("int32", *_UP_TO_FP32)),
    "e4m3": Format("e4m3", "fp32", _UP_TO_FP32, ("tensor", "row", "block")),
    "e5m2": Format("e5m2", "fp32", _UP_TO_FP32, ("tensor", "row", "block")),
}


class Scaling(NamedTuple):
    """How many rows of `a`, steps along K and columns of `b` share one scale. None stands for all."""

    m: int | None
    n: int | None
    k: int | None


SCALINGS = {
    "tensor": Scaling(None, None, None),
    "row": Scaling(1, 1, None),
    "block": Scaling(1, SCALE_BLOCK, SCALE_BLOCK),
}


def varies_along_k(scaling: str | None) -> bool:
    """Whether a main loop must apply the scales, where otherwise the epilogue does."""
    return SCALINGS[scaling or "tensor"].k is not None


def check_scaling(scaling: str | None, dtype: str) -> None:
    if scaling not in (None, *FORMATS[dtype].scalings):
        having = " and ".join(name for name, format in FORMATS.items() if scaling in format.scalings)
        others = " or ".join(map(repr, FORMATS[dtype].scalings))
        raise ArgumentError(f"{scaling} scales are for {having}, not {dtype}; use scaling {others}")


def scale_shapes(scaling: str | None, rows: Shape, n: int, k: int) -> tuple[Shape, Shape]:
    """Those of one matrix's scale_a and scale_b. `rows` is M, which may be spread over several dimensions."""

    def count(extent: int, block: int | None) -> int:
        return ceil_div(extent, block) if block else 1

    blocks = SCALINGS[scaling or "tensor"]
    return (*(count(each, blocks.m) for each in rows), count(k, blocks.k)), (count(k, blocks.k), count(n, blocks.n))


def epilogue_dtype(out_dtype: str) -> str:
    return "fp32" if out_dtype in _UP_TO_FP32 else out_dtype


def result_dtype(dtype: str, wanted: str | None) -> str:
    if dtype not in FORMATS:
        raise ArgumentTypeError(f"the inputs are {dtype}, but jitgemm multiplies {', '.join(FORMATS)}")
    if wanted not in (None, *FORMATS[dtype].results):
        raise ArgumentTypeError(f"{dtype} inputs give a result in {' or '.join(FORMATS[dtype].results)}, not {wanted}")
    return wanted or FORMATS[dtype].results[0]


def dtype_name(argument: str, value: Any) -> str:
    """jitgemm's name for a dtype given as text, or as a torch, NumPy, CuPy or JAX dtype."""
    text = value.__name__ if isinstance(value, type) else str(value)
    name = _SPELLINGS.get(text.strip().lower().removeprefix("torch."))
    if text.strip().lower() == "tf32":
        raise ArgumentTypeError(
            f"{argument} cannot be tf32, which is a way to multiply fp32; use fp32 with the tf32 option"
        )
    if text.strip().lower() in ("fp8", "f8", "float8"):
        raise ArgumentTypeError(
            f"{argument} is {clipped(text)}, of which there are two kinds; say e4m3, the usual one, or e5m2"
        )
    if name is None:
        raise ArgumentTypeError(
            f"{argument} is {clipped(text)}, but jitgemm knows only {', '.join(DTYPES)}; convert it first"
        )
    return name
