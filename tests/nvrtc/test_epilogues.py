"""Epilogues and quantisers compile for every target, with no spills."""

import functools
from itertools import product

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm import math as jm
from jitgemm.bench.suites import suites
from jitgemm.kernels.quantiser import quantisers
from jitgemm.spec.target import CARDS
from tests.configs import CROWDED, flawless, kernel_for, launches_for, sampled
from tests.epilogues import random_function, traced

FUSED = {
    f"{case.suite}-{case.name}-{case.m}": case
    for suite in ("epilogues", "quantize-a", "quantize-out")
    for case in suites()[suite]
}
OPERANDS = "number=number,column=column:bf16,row=row:fp32,element=element:bf16,other=group:fp32"


@pytest.mark.parametrize(
    "name", sampled(list(FUSED), quick=["epilogues-clamped SwiGLU-4096", "epilogues-gain and residual-4096"])
)
def test_the_benchmarks_kernels(name):
    for launch in launches_for(FUSED[name].problem()):
        flawless(launch.kernel)


@pytest.mark.parametrize(
    ("card", "m", "gated"),
    sampled(
        product(("t4", "a100", "h100", "b200", "rtx5090"), (16, 4096), (False, True, "interleaved")),
        quick=[("t4", 16, False), ("a100", 16, "interleaved"), ("h100", 4096, True)],
    ),
)
def test_an_expression_with_every_kind_of_operand(card, m, gated):
    activation = traced(random_function(m + 3), gated)
    flawless(kernel_for(Problem(m, 4096, 4096, "fp16", activation=activation, operands=OPERANDS), card))


@pytest.mark.parametrize(
    ("name", "activation"),
    sampled(product(CROWDED, ("swiglu", "geglu")), quick=[("144x256", "swiglu"), ("256x160", "geglu")]),
)
def test_gating_has_registers_beside_the_chunks_that_a_tile_holds(name, activation):
    flawless(kernel_for(Problem(4096, 28672, 4096, activation=activation), config=CROWDED[name]))


def test_an_elastic_gated_tile_has_registers_for_a_bias():
    config = Config(tile=(128, 256, 64), cluster=(2, 1), swap_ab=False, elastic=True)
    flawless(kernel_for(Problem(512, 37888, 3584, activation="swiglu", bias_dtype="bf16"), config=config))


def test_a_gated_kernel_that_quantises_its_result():
    (launch,) = launches_for(Problem(4096, 28672, 4096, activation="swiglu", quantize_out=True))
    flawless(launch.kernel)


@pytest.mark.parametrize(
    ("card", "dtype", "codes", "scaling"),
    sampled(
        [
            *product(("l40s", "h100", "b200"), ("bf16", "fp16", "fp32"), ("e4m3", "e5m2"), ("tensor", "row", "block")),
            *product(("t4", "a100"), ("bf16", "fp16"), ["int8"], ("tensor", "row")),
        ],
        quick=[("l40s", "fp16", "e5m2", "block"), ("b200", "fp32", "e4m3", "tensor"), ("t4", "bf16", "int8", "row")],
    ),
)
def test_the_quantisers(card, dtype, codes, scaling):
    for kernel in quantisers(dtype, codes, scaling, None, CARDS[card]):
        flawless(kernel)


def test_the_longest_expression_is_not_unrolled_over_the_tile():
    longest = jitgemm.epilogue(lambda y: functools.reduce(lambda x, _: jm.tanh(x) + y, range(64), y))
    assert len(longest.operations) == 128
    assert len(flawless(kernel_for(Problem(4096, 4096, 4096, activation=longest)))) < 500_000


@pytest.mark.parametrize(
    ("function", "out_dtype", "is_coarse"),
    [
        (lambda y: 30 * jm.tanh(y / 30), "bf16", True),
        (lambda y: 30 * jm.tanh(y / 30), "fp16", False),
        (lambda y: jm.tanh(y) - y, "bf16", False),
        (lambda y: jm.exp(8 * jm.tanh(y)), "bf16", False),
        (lambda y: 30 * jm.tanh(jm.round_to(y, "bf16")), "bf16", False),
    ],
)
def test_the_hardwares_tanh_serves_only_where_its_error_stays_below_the_results(sass, function, out_dtype, is_coarse):
    problem = Problem(16, 4096, 4096, out_dtype=out_dtype, activation=jitgemm.epilogue(function))
    assert ("MUFU.TANH" in sass(flawless(kernel_for(problem)))) == is_coarse
