"""The operators for a `PackedWeight`, which reaches them as its storage and the fields of its `Packing`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.errors import ArgumentTypeError
from jitgemm.integrations.torch import operators
from jitgemm.integrations.torch.activations import Backward
from jitgemm.integrations.torch.operator import PACKING_FIELDS, Operator, is_batched, library
from jitgemm.packing.packer import unpacked
from jitgemm.spec.formats import dtype_name
from jitgemm.spec.packing import Packed, Packing


class Reassembled(Packed):
    def __init__(self, storage: Tensor, keywords: dict[str, Any], fields: Iterable[str] = PACKING_FIELDS) -> None:
        """Takes the `fields` out of an operator's keywords."""
        self.storage, self.packing = storage, _packing(*(keywords.pop(name, None) for name in fields))


def taken_apart(weight: Any, fields: Iterable[str] = PACKING_FIELDS) -> tuple[Tensor, dict[str, Any]]:
    """The operand and the keywords that stand for it."""
    storage, (format, group_size, shape, act_order_k) = weight.storage, weight.packing
    if not isinstance(storage, Tensor):
        raise ArgumentTypeError(
            "this PackedWeight was not made from torch tensors, so torch cannot follow its memory; pack it from a "
            "tensor, or call jitgemm's own functions"
        )
    return storage, dict(zip(fields, (format, group_size, list(shape), act_order_k), strict=True))


def _packing(format: Any, group_size: int | None, shape: Any, act_order_k: int | None) -> Packing:
    return Packing(format, group_size, tuple(shape), act_order_k)


def _unpack(after: Tensor, storage: Tensor, dtype: torch.dtype, sm_count: int | None, *fields: Any) -> Any:
    return unpacked(storage, _packing(*fields), dtype_name("dtype", dtype), storage.get_device(), sm_count)


def _fake_unpack(after: Tensor, storage: Tensor, dtype: torch.dtype, sm_count: int | None, *fields: Any) -> Tensor:
    return storage.new_empty(_packing(*fields).shape, dtype=dtype)


# `after` is not read. It keeps a compiler from unpacking early, and so from holding every layer's plain weight at once.
library.define(
    "unpack(Tensor after, Tensor storage, ScalarType dtype, int? sm_count, str b_format, int? group_size, "
    "int[] b_shape, int? act_order_k) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
library.impl("unpack", _unpack, "CompositeExplicitAutograd")
torch.library.register_fake("jitgemm::unpack", _fake_unpack, lib=library)


def unpack(after: Tensor, storage: Tensor, *others: Any) -> Any:
    """Once for a whole batch of gradients."""
    return torch.ops.jitgemm.unpack(storage if is_batched(after) else after.detach(), storage, *others)


QUANTISING: dict[str, Operator] = {}  # for quantize_out, by the function's name


def _packed_operator(
    function: str, arguments: str, fake: Callable[..., Tensor], backward: Callable[..., dict[str, Tensor]]
) -> Operator:
    """`fake` and `backward` are those of the plain operator, and are given a plain weight."""

    def as_operand(weight: Tensor) -> Tensor:
        return weight if function == "linear" else weight.mT

    def run(a: Tensor, storage: Tensor, **keywords: Any) -> Tensor:
        weight = Reassembled(storage, keywords)
        return getattr(jitgemm, function)(a, weight, **keywords)

    def packed_fake(a: Tensor, storage: Tensor, **keywords: Any) -> Tensor:
        return fake(a, as_operand(a.new_empty(keywords["b_shape"])), **keywords)

    def packed_backward(call: Backward, grad: Tensor) -> dict[str, Tensor]:
        a, options = call.saved["a"], call.options
        if "a" in call.needs:
            fields = (options[name] for name in PACKING_FIELDS)
            weight = unpack(grad, call.saved["b"], a.dtype, options["sm_count"], *fields)
        else:  # no other gradient reads it
            weight = a.new_empty(0, 0)
        return backward(call._replace(saved=call.saved | {"b": as_operand(weight)}), grad)

    arguments = " ".join((arguments, *PACKING_FIELDS))
    QUANTISING[function] = Operator(
        f"quantizing_packed_{function}", f"{arguments} quantize_out", run, packed_fake, None, returns="(Tensor, Tensor)"
    )
    return Operator(f"packed_{function}", arguments, run, packed_fake, packed_backward)


linear = _packed_operator("linear", "x storage bias c alpha beta", operators.fake_linear, operators.linear_backward)
gemm = _packed_operator("gemm", "a storage bias c alpha beta", operators.fake_gemm, operators.gemm_backward)
grouped_gemm = _packed_operator(
    "grouped_gemm",
    "a storage bias offsets counts axis expected_m",
    operators.fake_grouped_gemm,
    operators.grouped_backward,
)
