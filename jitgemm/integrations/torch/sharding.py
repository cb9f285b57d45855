"""A linear layer on DTensors, as tensor parallelism makes them: each rank multiplies its own shards."""

import sys
from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.functional import linear


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and there is no DTensor until it is
    return module is not None and isinstance(tensor, module.DTensor)


def sharded_linear(x: Any, weight: Any, bias: Any, options: dict[str, Any]) -> Tensor:
    """Placements that need communication first are left to torch's own rules."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    last, whole = x.dim() - 1, Replicate()
    # From the placements of x and the weight to those of the result, of x's gradient and of the weight's gradient.
    rules = {
        (whole, whole): (whole, whole, whole),
        (whole, Shard(0)): (Shard(last), Partial(), Shard(0)),
        (Shard(last), Shard(1)): (Partial(), Shard(last), Shard(1)),
        **{(Shard(axis), whole): (Shard(axis), Shard(axis), Partial()) for axis in range(last)},
    }
    found = [rules.get(pair) for pair in zip(x.placements, weight.placements, strict=False)]
    if None in found or x.device_mesh != weight.device_mesh:
        return torch.nn.functional.linear(x, weight, bias)
    of_result, of_x, of_weight = zip(*found, strict=True)
    local = linear(x.to_local(grad_placements=of_x), weight.to_local(grad_placements=of_weight), **options)
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    strides = torch.empty(shape, device="meta").stride()
    result = DTensor.from_local(local, x.device_mesh, of_result, shape=shape, stride=strides)
    return result if bias is None else result + bias.to(result.dtype)
