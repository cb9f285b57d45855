"""Takes each call the cheapest way that torch could not tell from the dispatcher's, which costs more than a launch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitgemm.spec.errors import UnsupportedError

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforming = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing


def route(tensors: tuple[Any, ...], operator: Any, recorded: Any, direct: Any) -> Any:
    """`operator` if anything is watching, else `recorded` if autograd needs the call, else `direct`."""
    if _is_compiling():
        return operator
    if forward_ad._current_level >= 0:  # the operator would drop the tangents without a word
        raise UnsupportedError("jitgemm has no forward-mode derivative; use reverse mode, or torch's own layers")
    if _dispatch_modes() or _function_modes() or _transforming() or _tracing():
        return operator
    chosen, records = direct, torch.is_grad_enabled()
    for each in tensors:
        if each is not None:
            if type(each) not in _PLAIN or each.is_meta:
                return operator
            if records and each.requires_grad:
                chosen = recorded
    return chosen
