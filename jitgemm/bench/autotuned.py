"""The peer that is cuBLASLt at its best: the winner of a short race among the algorithms that it suggests."""

import functools
from collections.abc import Sequence

from jitgemm.bench import cublaslt, graphs, programs
from jitgemm.bench.peers import Call, Tensors
from jitgemm.bench.suites import Case
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.testing import timing

NAME = "autotuned cuBLASLt"

_ROUNDS = 4
_TURN_US = 400


def serves(case: Case, problem: Problem) -> bool:
    is_dense = not (case.convolution or case.grouping or case.scaling or case.b_format or case.is_fused)
    return is_dense and problem.dtype in cublaslt.DATA_TYPES


def fastest(case: Case, problem: Problem, copies: Sequence[Tensors], target: Target) -> Call:
    """The algorithms race under the conditions of the main race: on rotated weights, and with its SMs held."""
    first = copies[0]
    sums = first.out.new_empty(problem.m, problem.n) if problem.gated else None
    sms = target.sm_count - case.held_sms if case.held_sms else 0
    matmul = cublaslt.Matmul(problem.dtype, first.a, first.b, first.out if sums is None else sums, sms)

    def by(algorithm: object, x: Tensors) -> None:
        matmul.launch(algorithm, x.a, x.b, x.out if sums is None else sums)
        if sums is not None:
            programs.activate(str(problem.activation), sums, x.out)

    suggested: list[Call] = [functools.partial(by, algorithm) for algorithm in matmul.algorithms()]
    if not (calls := [call for call in suggested if _runs(call, first)]):
        raise cublaslt.Refusal(f"none of the {len(suggested)} algorithms that cuBLASLt suggests runs")
    rough_us = graphs.rough_us(problem, target)
    captured = graphs.Graphs({call: graphs.Rotation(call, copies, rough_us) for call in calls}, _TURN_US)
    # So few turns would otherwise favour whichever ran before the clock fell.
    times = timing.at_one_clock(*captured.turns(_ROUNDS, programs.holding(case.held_sms)))
    return min(times, key=times.__getitem__)


def _runs(call: Call, first: Tensors) -> bool:
    """Tried outside a capture, which a refusal would spoil."""
    try:
        call(first)
    except cublaslt.Refusal:
        return False
    return True
