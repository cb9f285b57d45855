"""What makes a `Problem` a whole mixture-of-experts layer, and the limits on one."""

from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.operand_kinds import kinds_in
from jitgemm.spec.packing import ACTIVATIONS

MAX_EXPERTS = 2048  # on one GPU; the sort counts them in shared memory
MAX_TOP_K = 32  # a lane for each choice

LAYER_FIELDS = ("top_k", "global_experts", "weighted_input", "down_bias_dtype", "layout_down", "align_down")

_NOT_FOR_LAYERS = ("grouping", "window", "c_dtype", "quantize_out", "act_order_k", "align_out")


def check_layer(problem: Any, most_routes: int) -> None:
    if not problem.top_k:
        if given := [name for name in LAYER_FIELDS if getattr(problem, name)]:
            raise ArgumentError(f"with {', '.join(given)} this is an expert layer, which needs top_k too")
        return
    if problem.dtype not in ACTIVATIONS or problem.out_dtype not in (None, problem.dtype):
        raise ArgumentTypeError(
            f"an expert layer's input and result are both {' or both '.join(ACTIVATIONS)}, not {problem.dtype} and "
            f"{problem.out_dtype or problem.dtype}; FP8 is for its weights"
        )
    given = [name for name in _NOT_FOR_LAYERS if getattr(problem, name)]
    if given := given + [name for name in ("layout_a", "layout_out") if getattr(problem, name) != "row"]:
        raise ArgumentError(f"an expert layer has no {', '.join(given)}; leave that out")
    if problem.scaling and not problem.quantize_a:
        raise ArgumentError(f"an expert layer takes scales for plain weights in FP8 or int8, not in {problem.dtype}")
    for name, kind in kinds_in(problem.operands).items():
        if "m" in kind.axes:
            raise ArgumentError(f"an expert layer's operands may differ by column and by expert, and {name} is {kind}")
    checks.integer("the number of experts", problem.batch, 1, MAX_EXPERTS)
    checks.integer("the hidden size", problem.k, 1)
    checks.integer("an expert's width", problem.n, 1)
    checks.integer("the number of tokens times top_k", problem.m * problem.top_k, 0, most_routes)
