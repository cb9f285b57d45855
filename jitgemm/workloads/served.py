"""Which of a server's layers the plugins take, and what they call for each. `warm --for` follows the same rules."""

from dataclasses import replace
from typing import Any, NamedTuple

from jitgemm import settings
from jitgemm.errors import ArgumentError, ArgumentTypeError, ConfigError, UnsupportedError
from jitgemm.jit.program import Program
from jitgemm.kernels.norm import MAX_NORM_WIDTH, NORM_PIECE, norm_program
from jitgemm.planning.experts import resolve_layer
from jitgemm.planning.resolve import resolve
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.options import Options
from jitgemm.spec.packing import ACTIVATIONS
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import Request
from jitgemm.spec.shapes import EVERY_M
from jitgemm.spec.target import Target

# Only here have the kernels been raced against the servers' own.
_RACED_ARCH = "sm_90a"

_CLAMPED = (
    "(gate, up, limit, alpha, beta): gate = clamp(gate, max=limit); "
    "gate * sigmoid(alpha * gate) * (clamp(up, -limit, limit) + beta)"
)
CLAMPED_SWIGLU, INTERLEAVED_SWIGLU = f"gated{_CLAMPED}", f"interleaved{_CLAMPED}"  # DeepSeek-V4's, and gpt-oss's
SQUARED_RELU = "plain(y): y = maximum(y, 0); y * y"

_REFUSALS = (ArgumentError, ArgumentTypeError, ConfigError, UnsupportedError)


class Left(Exception):
    """The layer stays with the server. The message says why."""


class ServedLayer(NamedTuple):
    """One rank's part of a linear or an expert layer, as the server holds it.

    `fields` are those of a `Problem`. An FP8 weight has a `b_dtype` and a `scaling`, which is "block" or else "row",
    since activations are then scaled token by token. A quantised one has a `b_format`. Experts have `batch`, `top_k`
    and their `activation`, and the sizes of their gate_up weight.
    """

    n: int
    k: int
    dtype: str  # of the activations
    fields: dict[str, Any]
    # Whether only the layer itself reads its plain weight. That holds for QKV, gate_up, o and down projections, for
    # experts, and for an LM head that is not tied to the embeddings or shared with a draft model.
    may_pack: bool = False
    followed_by: str | None = None  # the gated activation that takes a linear layer's whole result


def served_problem(layer: ServedLayer, target: Target, options: Options) -> Problem:
    """What a plugin calls for one row of the layer. Raises `Left` if it does not take it."""
    check_served(target, layer.dtype)
    options = replace(options, in_step=True)
    fields, is_experts = dict(layer.fields), "top_k" in layer.fields
    if fields.get("act_order_k") not in (None, layer.k):
        raise Left("its shard cuts through act-order groups")
    if "b_dtype" in fields:
        fields["quantize_a"] = True
    elif layer.may_pack and layer.dtype == "bf16" and "b_format" not in fields and (format := settings.plugin_pack()):
        fields["b_format"] = format
    unit = FULL_ALIGNMENT // DTYPES[fields.get("b_dtype", layer.dtype)].bytes

    reason = ""
    for activation in dict.fromkeys((layer.followed_by, None)):
        fused: dict[str, Any] = fields | ({"activation": activation} if activation else {})
        try:
            problem = Problem(1, layer.n, layer.k, layer.dtype, **fused)
            if not problem.is_empty and layer.k % unit == 0 and layer.n % (unit << problem.gated) == 0:
                (resolve_layer if is_experts else resolve)(problem, target, options)
                return problem
            reason = f"its sizes are not multiples of {unit}"
        except _REFUSALS as error:
            reason = str(error)
    raise Left(reason)


def served_request(problem: Problem, options: Options, name: str = "") -> Request:
    """For every M, since a server's token limit does not bound it."""
    return Request(problem, EVERY_M, replace(options, in_step=True), name)


def served_norm(width: int, dtype: str, target: Target) -> Program:
    """For the RMSNorms that add the residual. Raises `Left` if the plugins do not take them."""
    check_served(target, dtype)
    if width % NORM_PIECE or width > MAX_NORM_WIDTH:
        raise Left(f"its width is not a multiple of {NORM_PIECE} up to {MAX_NORM_WIDTH}")
    return norm_program(width, dtype)


def check_served(target: Target, dtype: str) -> None:
    if target.arch != _RACED_ARCH:
        raise Left(f"jitgemm is known to be faster on {_RACED_ARCH}, and this GPU is {target.arch}")
    if dtype not in ACTIVATIONS:
        raise Left(f"its activations are {dtype}")
