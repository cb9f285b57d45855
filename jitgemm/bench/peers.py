"""Other libraries' calls for the benchmark cases that have scales or groups."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from jitgemm.bench.operands import TOLERANCE, CaseOperands, Weight


def usable_peers(operands: CaseOperands) -> tuple[dict[str, Callable[[Weight], object]], dict[str, str]]:
    """The case's peers that give the right result, and for each of the others, why it is missing."""
    usable: dict[str, Callable[[Weight], object]] = {}
    missing = {}
    for name in operands.case.peers:
        contender = functools.partial(CALLS[name], operands)
        try:
            error = operands.error_of(contender)
        except Exception as refusal:  # each library has errors of its own, and some assert
            lines = str(refusal).strip().splitlines() or [type(refusal).__name__]
            missing[name] = "not installed" if isinstance(refusal, ModuleNotFoundError) else lines[0][:200]
        else:
            if error <= TOLERANCE:
                usable[name] = contender
            else:
                missing[name] = f"its result is wrong, by a relative {error:.2g}"
    return usable, missing


def _scaled_mm(operands: CaseOperands, weight: Weight) -> Any:
    a, scale_a, out = operands.padded
    return torch._scaled_mm(a, weight.values.T, scale_a, weight.scale.T, out_dtype=out.dtype, out=out)


def _grouped_mm(operands: CaseOperands, weight: Weight) -> Any:
    return torch._grouped_mm(operands.a, weight.values.mT, operands.groups)


def _deep_gemm(operands: CaseOperands, weight: Weight) -> None:
    module, case = _deep_gemm_module(), operands.case
    matrices = ((operands.a, operands.scale_a), tuple(weight), operands.out)
    if case.grouping is None:
        module.fp8_gemm_nt(*matrices, compiled_dims="nk")
    elif case.grouping == "counts":
        module.m_grouped_fp8_fp4_gemm_nt_masked(*matrices, operands.groups, case.m)
    else:
        sums = {"use_psum_layout": True, "expected_m_for_psum_layout": case.m} if case.grouping == "offsets" else {}
        module.m_grouped_fp8_gemm_nt_contiguous(*matrices, operands.groups, **sums)


@functools.cache
def _deep_gemm_module() -> Any:
    module = importlib.import_module("deep_gemm")
    # Servers turn this on. SGLang's wheel has the switch only in its extension.
    if set_pdl := getattr(module, "set_pdl", None) or getattr(module._C, "set_pdl", None):
        set_pdl(True)
    return module


CALLS: dict[str, Callable[[CaseOperands, Weight], object]] = {
    "cuBLAS": _scaled_mm,
    "torch._scaled_mm": _scaled_mm,
    "torch._grouped_mm": _grouped_mm,
    "DeepGEMM": _deep_gemm,
}
