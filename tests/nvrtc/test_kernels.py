"""Real compiles: no spills, no serialised wgmma, and the instructions that the design calls for."""

import re
from dataclasses import replace
from itertools import product
from math import prod

import pytest

import jitgemm
from jitgemm import Problem
from tests.configs import ELASTIC, SPREAD, flawless, kernel_for, kernel_set, sample, sampled
from tests.processes import CHECKOUT

LAYER = Problem(4096, 4096, 4096)
VARIANTS = {
    "fp16-mn-major": {"dtype": "fp16", "out_dtype": "fp16", "layout_a": "col", "layout_b": "row", "layout_out": "col"},
    "bias-gelu": {"bias_dtype": "bf16", "activation": "gelu"},
    "c-silu": {"c_dtype": "bf16", "bias_dtype": "fp32", "activation": "silu"},
    "fp32-gelu-tanh": {"out_dtype": "fp32", "c_dtype": "fp32", "activation": "gelu_tanh"},
    "odd-output-relu": {"n": 50257, "activation": "relu"},
}


@pytest.mark.parametrize(
    "config", sampled(SPREAD, quick=["wide", "1x2-swapped", "decode", "some-owners", "split-and-multicast"])
)
def test_the_machine_code_is_what_the_config_says(sass, config):
    kernel = kernel_for(LAYER, config=config)
    code, constants = sass(flawless(kernel)), kernel.constants
    products = re.findall(r"HGMMA\.64x(\d+)x16\.F32\.BF16", code)
    assert products == [str(constants["columns"])] * (constants["blocks"] * config.tile[2] // 16)
    assert code.count("WARPGROUP.DEPBAR") == 2  # the two waits that the main loop has, and none added
    assert all(instruction in code for instruction in ("UTMALDG", "UTMASTG", "STSM"))
    assert ("MULTICAST" in code) == (config.cluster != (1, 1))
    assert ("STAS" in code) == (config.split_k > 1)
    assert ("USETMAXREG" in code) == bool(constants["registers"])
    assert "MEMBAR.ALL.GPU" not in code


@pytest.mark.parametrize("config", sampled(ELASTIC, quick=["swapped", "split-unswapped"]))
def test_an_elastic_kernel_has_a_loop_for_each_width(sass, config):
    kernel = kernel_for(LAYER, config=config)
    code, (least, most, unit) = sass(flawless(kernel)), kernel.elastic.widths
    assert set(map(int, re.findall(r"HGMMA\.64x(\d+)x16", code))) == set(range(least, most + 1, unit))
    assert code.count("WARPGROUP.DEPBAR") == (most - least) // unit + 2
    # ptxas 13.0 folds `max(0, min(x, y)) == y` into this form, and then gets it wrong.
    assert not re.search(r"MNMX\.RELU R\d+, P", code)


def test_loads_of_c_and_bias_cannot_move_above_the_wait_for_the_previous_kernel(sass):
    code = sass(flawless(kernel_for(replace(LAYER, m=16, **VARIANTS["c-silu"]))))
    assert 0 < code.index("ACQBULK") < code.index("LDG.E")
    assert "LDG.E.CONSTANT" not in code.replace(".U16", "")


@pytest.mark.parametrize("step", sampled([11, 1], quick=[11]))
def test_every_kernel_of_a_weight(step):
    kernels = kernel_set(Problem(1, 6144, 4096))[::step]
    assert len({flawless(kernel) for kernel in kernels}) == len(kernels)


@pytest.mark.parametrize(
    ("variant", "m"),
    sampled(product(VARIANTS, (8, 104, 776, 8192)), quick=list(zip(VARIANTS, (776, 8192, 104, 8, 104), strict=True))),
)
def test_the_planners_choice_under_each_epilogue_and_layout(variant, m):
    flawless(kernel_for(replace(LAYER, m=m, **VARIANTS[variant])))


@pytest.mark.parametrize("seed", sampled(range(24), quick=range(4)))
def test_a_seeded_sample_of_legal_configs(seed):
    problem, config = sample(seed)
    flawless(kernel_for(problem, config=config, dynamic=["m", "k", "", "mnk"][seed % 4]))


def test_the_debug_build_and_k_of_zero():
    kernel = kernel_for(replace(LAYER, k=0))
    flawless(replace(kernel, constants=kernel.constants | {"trace_sms": True}))


def test_a_flaw_would_be_noticed(cache_dir, caplog):
    kernel = kernel_for(LAYER, config=SPREAD["wide"])
    with_a_call = kernel.build.render().replace("  wgmma_wait<1>();", '  printf("serialises"); wgmma_wait<1>();')
    jitgemm.Program("{% raw %}" + with_a_call + "{% endraw %}", kernel.name).compile("h100")
    assert re.search("may be slow: .*C75", caplog.text)


def test_a_compile_error_carries_the_log_and_the_source_and_caches_nothing(cache_dir):
    kernel = kernel_for(LAYER)
    constants = kernel.build.constants | {"out_dtype": "no_such_type"}
    with pytest.raises(jitgemm.CompileError, match="no_such_type") as caught:
        jitgemm.Program(CHECKOUT / "templates/wgmma/kernel.cu.j2", kernel.name, constants=constants).compile("h100")
    assert "no_such_type" in caught.value.log
    assert "using Out = no_such_type;" in caught.value.source
    assert not list(cache_dir.rglob("*.kernel"))


@pytest.mark.parametrize("variant", sampled(VARIANTS, quick=["bias-gelu"]))
def test_kernels_that_sum_parts_in_turn_keep_both_sums_in_registers(variant):
    kernels = kernel_set(replace(LAYER, **variant | {"n": 1280}), batch_invariant=True)
    in_turn = sorted((each for each in kernels if each.constants["in_turn"]), key=lambda each: prod(each.config.tile))
    assert len({flawless(kernel) for kernel in in_turn[-3:]}) == 3
