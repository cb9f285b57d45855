"""Element types, under jitgemm's names and everyone else's."""

from typing import Any, NamedTuple

from jitgemm.spec.errors import ArgumentTypeError
from jitgemm.spec.quoting import clipped


class DType(NamedTuple):
    name: str
    bytes: int
    long_name: str  # as torch and NumPy spell it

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
        DType("bf16", 2, "bfloat16"),
        DType("fp16", 2, "float16"),
        DType("fp32", 4, "float32"),
        DType("fp64", 8, "float64"),
        DType("e4m3", 1, "float8_e4m3fn"),
        DType("e5m2", 1, "float8_e5m2"),
        DType("int8", 1, "int8"),
        DType("int32", 4, "int32"),
    )
}

_SPELLINGS = {"half": "fp16", "f16": "fp16", "f32": "fp32", "f64": "fp64", "double": "fp64"} | {
    spelling: dtype.name for dtype in DTYPES.values() for spelling in (dtype.name, dtype.long_name)
}

FP8 = ("e4m3", "e5m2")
_UP_TO_FP32 = ("bf16", "fp16", "fp32")

# For each dtype of a and b, those that the result may have. The first is the default.
RESULT_DTYPES = {
    "bf16": _UP_TO_FP32,
    "fp16": ("fp16", "bf16", "fp32"),
    "fp32": ("fp32", "bf16", "fp16"),
    "fp64": ("fp64",),
    "int8": ("int32", *_UP_TO_FP32),
    "e4m3": _UP_TO_FP32,
    "e5m2": _UP_TO_FP32,
}

# For each dtype that an epilogue computes in, those that c and the bias may have.
TERM_DTYPES = {"fp32": _UP_TO_FP32, "fp64": ("fp64", *_UP_TO_FP32), "int32": ("int32",)}


def sum_dtype(dtype: str) -> str:
    """What products of this dtype are added up in."""
    return {"fp64": "fp64", "int8": "int32"}.get(dtype, "fp32")


def epilogue_dtype(out_dtype: str) -> str:
    return "fp32" if out_dtype in _UP_TO_FP32 else out_dtype


def result_dtype(dtype: str, wanted: str | None) -> str:
    if dtype not in RESULT_DTYPES:
        raise ArgumentTypeError(f"the inputs are {dtype}, but jitgemm multiplies {', '.join(RESULT_DTYPES)}")
    if wanted not in (None, *RESULT_DTYPES[dtype]):
        raise ArgumentTypeError(f"{dtype} inputs give a result in {' or '.join(RESULT_DTYPES[dtype])}, not {wanted}")
    return wanted or RESULT_DTYPES[dtype][0]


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
