"""Element types, under jitgemm's names and everyone else's."""

from typing import Any, NamedTuple

from jitgemm.spec.errors import ArgumentTypeError


class DType(NamedTuple):
    name: str
    bytes: int
    long_name: str  # as torch and NumPy spell it


DTYPES = {
    dtype.name: dtype
    for dtype in (DType("bf16", 2, "bfloat16"), DType("fp16", 2, "float16"), DType("fp32", 4, "float32"))
}

_SPELLINGS = {"half": "fp16", "f16": "fp16", "f32": "fp32"} | {
    spelling: dtype.name for dtype in DTYPES.values() for spelling in (dtype.name, dtype.long_name)
}


def dtype_name(argument: str, value: Any) -> str:
    """jitgemm's name for a dtype given as text, or as a torch, NumPy, CuPy or JAX dtype."""
    text = value.__name__ if isinstance(value, type) else str(value)
    name = _SPELLINGS.get(text.strip().lower().removeprefix("torch."))
    if name is None:
        raise ArgumentTypeError(f"{argument} is {text}, but jitgemm knows only {', '.join(DTYPES)}; convert it first")
    return name
