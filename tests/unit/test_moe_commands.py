"""Expert layers in `explain`, `selftest` and a model's warming. test_tune.py has `tune`."""

import ctypes
from random import Random

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.cli import main
from jitgemm.gpu import driver
from jitgemm.planning.experts import resolve_layer, sorts
from jitgemm.selftest import check
from jitgemm.selftest.layer_cases import layer_cases
from jitgemm.spec.target import CARDS
from jitgemm.workloads.sources import requests_from
from tests.experts import CLAMPED, assert_matches, random_layer
from tests.unit import fake_packing, fake_routing
from tests.unit.commands import report
from tests.unit.models import LLAMA, MODELS

FLAGS = "--target h100 --shape 40x160x144 --batch 6 --top-k 3 --activation swiglu --dtype fp16".split()  # noqa: SIM905
MIXTRAL = MODELS["mixtral-8x7b"]["config"]


@pytest.mark.parametrize(("tokens", "is_sorted"), [(1, False), (40, True)])
def test_explain_lists_the_launches_of_a_call(gpu, tokens, is_sorted):
    jitgemm.moe(**random_layer(tokens, 144, 80, 6, 3))
    found = jitgemm.explain(Problem.moe(tokens, 144, 80, 6, 3, "fp16"))
    assert (len(found.launches), found.sorts_routes) == (len(gpu.launches), is_sorted)
    assert found.launches[-3:-1] == ("multiply by gate_up", "multiply by down")
    first, second = found.gemms
    assert (found.config, found.estimated_us) == (first.config, first.estimated_us + second.estimated_us)
    assert found.workspace_bytes >= tokens * 3 * (144 + 80) * 2
    assert str(found).count("Config ") == 2


def test_explain_names_the_launches_that_quantise_and_unpack(fake_compiler):
    by_row = jitgemm.explain(Problem.moe(1, 256, 128, 4, 2, b_dtype="e4m3", scaling="row"), target="h100")
    assert by_row.launches[::2] == ("sort the routes and quantise x", "quantise the hidden values", by_row.launches[4])
    packed = jitgemm.explain(Problem.moe(1, 256, 128, 4, 2, "fp16", b_format="int4"), target="t4")
    assert packed.launches[:4:2] == ("unpack gate_up", "unpack down")
    assert packed.packed_bytes == sum(gemm.packed_bytes for gemm in packed.gemms)


def test_the_command_gives_both_gemms_and_every_launchs_code(fake_compiler):
    facts = report("explain", *FLAGS, "--show", "cuda")
    assert [gemm["config"]["kernel"] for gemm in facts["gemms"]] == ["wgmma"] * 2
    assert facts["cuda"].count("// ======== Launch") == len(facts["launches"]) == 4


def test_what_has_no_one_kernel_is_refused(fake_compiler, capsys):
    for function in (jitgemm.plan, jitgemm.configs):
        with pytest.raises(jitgemm.UnsupportedError, match="whole expert layer"):
            function(Problem.moe(1, 144, 80, 6, 3), target="h100")
    assert main(["configs", *FLAGS]) == 2
    assert "whole expert layer" in capsys.readouterr().err
    with pytest.raises(jitgemm.ArgumentError, match="launches no kernel"):
        jitgemm.explain(Problem.moe(0, 144, 80, 6, 3), target="h100")


@pytest.mark.parametrize("card", ["t4", "a100", "l4", "h100", "b200", "rtx5090"])
def test_each_card_can_launch_its_self_tests_layers(cache_dir, card):
    cases = list(layer_cases(CARDS[card], Random(0)))
    assert all(resolve_layer(case.problem, CARDS[card], case.options).combine for case in cases)
    kinds = {(case.config.kernel, case.problem.b_format or case.problem.scaling, sorts(case.problem)) for case in cases}
    assert {("mma", None, False), ("mma", None, True)} <= kinds
    assert "int4" in {format for _, format, _ in kinds}
    if card == "h100":
        assert {("wgmma", format, True) for format in (None, "int4", "block", "row")} <= kinds


@pytest.fixture
def faults(gpu, monkeypatch):
    fake_packing.install(gpu, monkeypatch.setattr)

    def of_the_layers():
        with driver.on_device(0):
            return [check.fault_in(case, 0) for case in layer_cases(driver.device(0).target, Random(0))]

    return of_the_layers


def test_the_self_test_passes_right_layers_and_finds_one_lost_route(faults, monkeypatch):
    assert set(faults()) == {None}
    combine = fake_routing.combine

    def forgetful(kernel, fields, routes):
        routes.weights[np.flatnonzero(routes.experts >= 0)[-1]] = 0
        combine(kernel, fields, routes)

    monkeypatch.setattr(fake_routing, "combine", forgetful)
    assert {str(fault)[:20] for fault in faults()} == {"the results of 1 of "}


@pytest.mark.parametrize(("field", "name"), [("out", "out"), ("workspace", "workspace")])
def test_the_self_test_finds_a_layers_stray_write(faults, monkeypatch, field, name):
    combine = fake_routing.combine

    def straying(kernel, fields, routes):
        combine(kernel, fields, routes)
        ctypes.memset(getattr(fields, field) - 1, 7, 1)

    monkeypatch.setattr(fake_routing, "combine", straying)
    assert set(faults()) == {f"1 bytes outside {name} were written, the first at -1 from its address"}


def layers_of(model, fields=None, **scope):
    requests = [request for request in requests_from(model, fields or {}, **scope) if request.problem.top_k]
    assert all(request.optional for request in requests)
    return [request.problem for request in requests]


BLOCKS = {"b_dtype": "e4m3", "scaling": "block"}


@pytest.mark.parametrize(
    ("model", "fields", "scope", "expected"),
    [
        ("llama-3-8b", {}, {}, []),
        ("mixtral-8x7b", {}, {"tp": 2}, [Problem.moe(1, 4096, 7168, 8, 2)]),
        ("mixtral-8x7b", {"b_format": "int4"}, {}, [Problem.moe(1, 4096, 14336, 8, 2, b_format="int4")]),
        ("mixtral-8x7b", {"dtype": "fp32"}, {}, []),
        ("mixtral-8x7b", {"activation": "silu"}, {}, [Problem.moe(1, 4096, 14336, 8, 2)]),
        ("qwen3-30b-a3b", {"weighted_input": True}, {}, [Problem.moe(1, 2048, 768, 128, 8, weighted_input=True)]),
        ("deepseek-v3", {}, {"tp": 8, "ep": 4}, [Problem.moe(1, 7168, 1024, 64, 8, global_experts=256, **BLOCKS)]),
        ("deepseek-v3", {"dtype": "bf16"}, {}, [Problem.moe(1, 7168, 2048, 256, 8, **each) for each in (BLOCKS, {})]),
        (
            MIXTRAL | {"hidden_act": "gelu", "num_experts_per_tok": 3},
            {"activation": CLAMPED},
            {},
            [Problem.moe(1, 4096, 14336, 8, 3, activation=each) for each in ("geglu", CLAMPED)],
        ),
    ],
)
def test_a_models_layers(model, fields, scope, expected):
    assert layers_of(model, fields, **scope) == expected


@pytest.mark.parametrize(
    ("changes", "fields", "reason"),
    [({"hidden_act": "relu2"}, {}, "hidden_act is 'relu2'"), ({}, {"c_dtype": "bf16"}, "has no c_dtype")],
)
def test_a_layer_that_moe_cannot_run_is_left_out_with_a_warning(cache_dir, caplog, changes, fields, reason):
    assert layers_of(MIXTRAL | changes, fields) == []
    assert reason in caplog.text


def test_a_layers_flag_needs_a_model_that_has_one():
    with pytest.raises(jitgemm.ArgumentError, match="weighted_input cannot apply"):
        requests_from(LLAMA, {"weighted_input": True})


def test_a_warmed_model_serves_moe_frozen(gpu):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 8, "vocab_size": 128}
    jitgemm.warm(MIXTRAL | sizes, dtype="fp16", ep=2, max_tokens=1)
    jitgemm.freeze()
    for tokens in (1, 300):
        arrays = random_layer(tokens, 128, 64, 4, 2, extras=["expert_map", "addend"])
        assert_matches(jitgemm.moe(**arrays), arrays)
