"""An expert layer on the host, in fp64."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitgemm.spec.epilogues import epilogue_of
from jitgemm.spec.expression import values_of
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.testing.intervals import NUMPY
from jitgemm.testing.quantised import magnitudes, quantised
from jitgemm.testing.values import Values, nearest


def local_experts(ids: Values, experts: int, expert_map: Values | None = None) -> Values:
    """With -1 for each absent route."""
    if expert_map is not None:
        is_mapped = (ids >= 0) & (ids < len(expert_map))
        ids = np.where(is_mapped, expert_map[np.where(is_mapped, ids, 0)], -1)
    return np.where((ids >= 0) & (ids < experts), ids, -1)


def layer_reference(
    arrays: Mapping[str, Any],
    activation: Any = "swiglu",
    *,
    operands: Mapping[str, Any] | None = None,
    weighted_input: bool = False,
    rounds_to: str | None = None,
    quantises: tuple[str, str] | None = None,
) -> Values:
    """`arrays` are named as in `moe`, and the weights hold their exact values, with any scales applied.

    Args:
        rounds_to: The dtype of the hidden values and of each expert's output, as the kernels have them.
        quantises: The scaling and the dtype of the codes that each GEMM's input becomes.
    """
    x, gate_up, down = (np.asarray(arrays[name], np.float64) for name in ("x", "gate_up", "down"))
    chosen = local_experts(arrays["expert_ids"], len(down), arrays.get("expert_map"))
    stored: Callable[[Values], Values] = (lambda y: nearest(y, rounds_to)) if rounds_to else np.asarray
    result = np.zeros(x.shape) + arrays.get("addend", 0)
    for expert in np.unique(chosen[chosen >= 0]):

        def own(name: str, weight: Values, expert: int = expert) -> Values:
            return np.asarray(np.broadcast_to(arrays.get(name, 0), weight.shape[:2])[expert])

        tokens, choices = np.nonzero(chosen == expert)
        weights = np.asarray(arrays["expert_weights"], np.float64)[tokens, choices, None]
        sums = _as_input(x[tokens], quantises) @ gate_up[expert].T * (weights if weighted_input else 1)
        by_expert = (len(down), 1, down.shape[2])
        mine = {name: np.broadcast_to(each, by_expert)[expert] for name, each in (operands or {}).items()}
        hidden = stored(_activated(sums + own("gate_up_bias", gate_up), activation, mine))
        outputs = stored(_as_input(hidden, quantises) @ down[expert].T + own("down_bias", down))
        np.add.at(result, tokens, outputs * (1 if weighted_input else weights))
    return np.asarray(result)


def _activated(sums: Values, activation: Any, operands: Mapping[str, Any]) -> Values:
    if activation is None:
        return sums
    epilogue = epilogue_of(activation)
    parts = (sums[:, ::2], sums[:, 1::2]) if epilogue.form == "interleaved" else np.hsplit(sums, len(epilogue.sums))
    inputs = {**epilogue.defaults, **operands, **dict(zip(epilogue.sums, parts, strict=True))}
    return np.broadcast_to(values_of(epilogue.expression, NUMPY, inputs)[-1], parts[0].shape)


def _as_input(rows: Values, quantises: tuple[str, str] | None) -> Values:
    if not quantises:
        return rows
    scaling, codes = quantises
    width = SCALE_BLOCK if scaling == "block" else rows.shape[1]
    largest = np.maximum.reduceat(magnitudes(rows), range(0, rows.shape[1], width), axis=1)
    values, scales = quantised(rows, largest.repeat(width, 1)[:, : rows.shape[1]], scaling, codes)
    return np.asarray(values * scales, np.float64)
