"""What `FlopCounterMode` counts for an operator: as for torch's own, two for each product, and no epilogue."""

from math import prod
from typing import Any

from jitgemm.spec.epilogues import is_gated


def flops(a: Any, b: Any, named: dict[str, Any], result: Any) -> Any:
    """Every tensor is given by its shape. Rows that no group owns and absent routes count too."""
    if "expert_ids" in named:
        gate_up, down = named.get("b_shape", b), named.get("down_shape", named["down"])
        return 2 * prod(named["expert_ids"]) * (prod(gate_up[1:]) + prod(down[1:]))
    sums = prod(result[1:] if named.get("axis") == "k" else result) * (1 + is_gated(named["activation"]))
    return 2 * sums * (prod(b[1:]) if "stride" in named else a[-1])
