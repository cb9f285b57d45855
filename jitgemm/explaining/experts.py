"""An expert layer's launches, around the explanations of its two GEMMs."""

import textwrap
from dataclasses import replace

from jitgemm.explaining.explanation import Explanation, check_not_empty, explanation_of, formatted, free_sms_of
from jitgemm.planning.experts import halves_of, resolve_layer, sorts
from jitgemm.planning.launch import Launch, multiplying, workspace_of
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.text import counted

_GEMMS = ("gate_up", "down")


def named_launches(layer: Problem, target: Target, options: Options) -> list[tuple[str, Launch]]:
    """In order, each with what it does."""
    check_not_empty(layer)
    parts = resolve_layer(layer, target, options)
    named = [("sort the routes" + " and quantise x" * layer.quantize_a, launch) for launch in parts.sort]
    for weight in _GEMMS:
        launches = getattr(parts, weight)
        named += [(_job(launch, weight, launch is multiplying(launches)), launch) for launch in launches]
    return named + [("add up each token's routes", launch) for launch in parts.combine]


def _job(launch: Launch, weight: str, multiplies: bool) -> str:
    if multiplies:
        return f"multiply by {weight}" + ", and quantise the hidden values" * launch.kernel.quantizes
    return f"unpack {weight}" if launch.kernel.traits.b_format else "quantise the hidden values"


def layer_explanation(layer: Problem, target: Target, options: Options) -> Explanation:
    """The fields that describe one kernel are the first GEMM's."""
    jobs, launches = zip(*named_launches(layer, target, options), strict=True)
    *halves, of_halves = halves_of(layer, options)
    first, second = gemms = tuple(explanation_of(half, target, of_halves) for half in halves)
    workspace_bytes, estimated_us = workspace_of(launches), first.estimated_us + second.estimated_us
    sections = {
        "Layer": [_layer_line(layer, target, launches[-1].sm_cap)],
        "Routes": [
            f"{halves[0].m:,}, " + ("sorted by expert" if sorts(layer) else "not sorted: each is its own group")
        ],
        "Launches": [f"{number}. {job}" for number, job in enumerate(jobs, 1)],
        "Workspace": [f"{workspace_bytes:,} bytes"],
        "Estimate": [f"{estimated_us:.1f} us for the two GEMMs, if the tokens choose their experts evenly"],
    }
    reports = (f"{name}:\n{textwrap.indent(str(gemm), '  ')}" for name, gemm in zip(_GEMMS, gemms, strict=True))
    return replace(
        first,
        estimated_us=estimated_us,
        free_sms=min(first.free_sms, second.free_sms, free_sms_of([x for x in launches if x.kernel.copies], target)),
        workspace_bytes=workspace_bytes,
        packed_bytes=first.packed_bytes and first.packed_bytes + (second.packed_bytes or 0),
        warnings=first.warnings + second.warnings,
        launches=jobs,
        sorts_routes=sorts(layer),
        gemms=gemms,
        _report="\n\n".join((formatted(sections), *reports)),
    )


def _layer_line(layer: Problem, target: Target, sm_cap: int | None) -> str:
    everywhere = max(layer.batch, layer.global_experts or 0)
    experts = counted(everywhere, "expert") + f" ({layer.batch:,} here)" * (everywhere > layer.batch)
    cap = f", capped at {counted(sm_cap, 'SM')}" if sm_cap else ""
    return (
        f"{counted(layer.m, 'token')} of {layer.k} in {layer.dtype}, top {layer.top_k} of {experts} "
        f"of width {layer.out_columns}, on {target}{cap}"
    )
