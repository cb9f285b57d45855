"""The FP8 calls that a config.json's quantization_config implies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitgemm.spec import checks
from jitgemm.spec.formats import FP8, SCALE_BLOCK

# Servers scale activations by the tensor or by the token as they see fit, and widen a weight's scale to match.
UNBLOCKED = ("tensor", "row")

WITHOUT_FP8 = {"scaling": None, "b_dtype": None, "fast_accumulation": False, "quantize_a": False}


class Fp8(NamedTuple):
    dtype: str
    scalings: tuple[str, ...]


def fp8_of(scheme: Mapping[str, Any]) -> Fp8 | None:
    """None for a scheme that jitgemm has no kernels for."""
    method, scalings = str(scheme.get("quant_method")).lower(), dict[str, None]()
    if method == "fp8":
        scalings |= dict.fromkeys(_scalings(scheme.get("weight_block_size")))
    elif method == "fbgemm_fp8":
        scalings["row"] = None
    elif method == "modelopt" and scheme.get("quant_algo") == "FP8":
        scalings |= dict.fromkeys(UNBLOCKED)
    elif method == "compressed-tensors":
        for group in _table(scheme.get("config_groups")).values():
            weights, activations = (_table(_table(group).get(name)) for name in ("weights", "input_activations"))
            if all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in (weights, activations)):
                scalings |= dict.fromkeys(_scalings(weights.get("block_structure"), weights.get("strategy")))
    if not scalings:
        return None
    return Fp8(checks.choice("quantization_config.fmt", scheme.get("fmt") or "e4m3", FP8), tuple(scalings))


def _scalings(block: Any, strategy: Any = None) -> tuple[str, ...]:
    if block is not None:
        return ("block",) if block in ([SCALE_BLOCK] * 2, (SCALE_BLOCK,) * 2) else ()
    return UNBLOCKED if strategy in (None, "tensor") else ("row",) if strategy == "channel" else ()


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
