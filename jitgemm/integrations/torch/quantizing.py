"""`quantize`, and the operator `jitgemm::quantize` behind it."""

from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.integrations.torch.operator import library, no_backward
from jitgemm.integrations.torch.operators import fake_quantised
from jitgemm.spec.formats import DTYPES, dtype_name


def quantize(
    x: Tensor,
    scaling: str,
    *,
    dtype: torch.dtype | str = torch.float8_e4m3fn,
    weight: bool = False,
    power_of_two: bool = False,
    sm_count: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`jitgemm.quantize`, with support for `torch.compile`. It has no backward pass."""
    if isinstance(dtype, str):
        dtype = getattr(torch, DTYPES[dtype_name("dtype", dtype)].long_name)
    values, scales = torch.ops.jitgemm.quantize(x, scaling, dtype, weight, power_of_two, sm_count)
    return values, scales


def _run(x: Tensor, scaling: str, dtype: torch.dtype, weight: bool, power_of_two: bool, sm_count: int | None) -> Any:
    return jitgemm.quantize(x, scaling, dtype=dtype, weight=weight, power_of_two=power_of_two, sm_count=sm_count)


library.define(
    "quantize(Tensor x, str scaling, ScalarType dtype, bool weight, bool power_of_two, SymInt? sm_count) "
    "-> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
library.impl("quantize", _run, "CompositeExplicitAutograd")
torch.library.register_fake("jitgemm::quantize", lambda x, *how: fake_quantised(x, x.shape, *how[:3]), lib=library)
torch.library.register_autograd("jitgemm::quantize", no_backward, lib=library)
