"""Each option is spelled alike as a keyword, a flag and a manifest's field, and a misspelling gets a suggestion."""

import dataclasses
import inspect
import json
import re
import shlex

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from tests.processes import CHECKOUT
from tests.unit.arrays import integers
from tests.unit.commands import calls_in, report

X, IMAGE, PROBLEM = integers(8, 8), integers(1, 3, 3, 8), Problem(8, 8, 8)
CALLS = {
    "gemm": lambda **options: jitgemm.gemm(X, X, **options),
    "linear": lambda **options: jitgemm.linear(X, X, **options),
    "grouped_gemm": lambda **options: jitgemm.grouped_gemm(X, X[None], offsets=np.array([8], np.int32), **options),
    "conv2d": lambda **options: jitgemm.conv2d(IMAGE, IMAGE, **options),
    **{
        name: lambda name=name, **options: getattr(jitgemm, name)(PROBLEM, **options)
        for name in ("plan", "configs", "explain", "warm", "preload", "tune")
    },
}

OPTIONS = {
    "sm_count": None,
    "config": None,
    "constant_b": False,
    "in_step": False,
    "batch_invariant": False,
    "dynamic": "m",
}
OF_A_CALL = OPTIONS | dict.fromkeys(("c", "bias", "out", "activation", "operands", "out_dtype", "stream"))
OF_A_CALL |= {"alpha": 1.0, "beta": 1.0, "tf32": False}
OF_A_GEMM = OF_A_CALL | dict.fromkeys(("scale_a", "scale_b", "scaling"))
OF_A_GEMM |= dict.fromkeys(("fast_accumulation", "quantize_a", "quantize_out"), False)
OF_A_PLAN = OPTIONS | {"target": None, "expected_m": None}
DEFAULTS = {
    "gemm": OF_A_GEMM,
    "linear": OF_A_GEMM,
    "grouped_gemm": OF_A_GEMM | {"offsets": None, "counts": None, "axis": "m", "expected_m": None},
    "conv2d": OF_A_CALL | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "weight_layout": None},
    "plan": OF_A_PLAN | {"weight_layout": None},
    "configs": OF_A_PLAN,
    "explain": OF_A_PLAN,
}

# Between them they give every field a value that is not its default.
SETTINGS = [
    {"dtype": "fp32", "tf32": True, "out_dtype": "fp16", "c_dtype": "fp16", "bias_dtype": "fp32", "activation": "relu"},
    {"layout_a": "col", "layout_b": "row", "layout_out": "col", "align_a": 4, "align_b": 4, "align_out": 4},
    {"dtype": "e4m3", "b_dtype": "e5m2", "scaling": "row", "fast_accumulation": True},
    {"b_dtype": "int8", "scaling": "row", "quantize_a": True, "quantize_out": True},
    {"activation": "plain(y, Gain): y * Gain", "operands": "Gain=row:fp32"},
    {"grouping": "counts", "batch": 3, "expected_m": 5},
    {"b_format": "int4", "group_size": 32, "act_order_k": 96},
    {"window": "2x2", "image": "6x6", "stride": "2x2", "padding": "1x1", "dilation": "1x2"},
    {"top_k": 2, "global_experts": 9, "weighted_input": True, "down_bias_dtype": "fp32", "layout_down": "row"},
    {"top_k": 2, "align_down": 4},
    {"sm_count": 7, "constant_b": True, "in_step": True, "batch_invariant": True, "dynamic": "mk"},
    {"kernel": "mma", "tile": "64x64x32", "warp_tile": "32x32x32", "instruction": "16x8x16", "stream_k": True},
    {"stages": 3, "cluster": "2x1", "split_k": 2, "swizzle": 4, "swap_ab": True, "max_utilization": 50},
    {"elastic": True},
]


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@pytest.mark.parametrize("name", CALLS)
def test_an_unknown_keyword_is_refused_with_a_suggestion(gpu, cache_dir, name):
    with pytest.raises(jitgemm.Error, match=r"'sm_cuont'; did you mean sm_count\?"):
        CALLS[name](sm_cuont=3)
    assert (gpu.launches, cache_dir.exists()) == ([], False)


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_unknown_keyword_is_a_type_error_even_after_the_same_call_without_it(gpu, name):
    CALLS[name]()
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'biass'"):
        CALLS[name](biass=None)


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_signature_shows_each_option_with_its_default(name):
    assert defaults_of(getattr(jitgemm, name)) == DEFAULTS[name]


@pytest.mark.parametrize("name", DEFAULTS)
def test_each_default_in_the_signature_can_be_passed(gpu, name):
    defaults = {keyword: value for keyword, value in DEFAULTS[name].items() if keyword != "offsets"}
    given, left_out = CALLS[name](**defaults), CALLS[name]()
    assert given.config == left_out.config if name == "plan" else np.array_equal(given, left_out)


def test_the_manuals_table_of_options_is_the_signature():
    table = (CHECKOUT / "docs" / "api.md").read_text().split("| Option | Default |")[1].split("\n\n")[0]
    names = {name for row in table.splitlines()[1:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert names == set(defaults_of(jitgemm.gemm))


def test_the_settings_below_leave_no_field_out():
    fields = {field.name for kind in (Problem, Config) for field in dataclasses.fields(kind)} - set("mnk")
    options = set(defaults_of(jitgemm.explain)) - {"target", "config"}
    assert {name for settings in SETTINGS for name in settings} == fields | options


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: list(settings)[-1])
def test_each_field_has_a_flag_and_a_place_in_a_manifest(cache_dir, tmp_path, settings):
    flags = [
        f"--{name.replace('_', '-')}" + f" {shlex.quote(str(value))}" * (value is not True)
        for name, value in settings.items()
    ]
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    (tmp_path / "a.toml").write_text("\n".join(["[[problem]]", 'shape = "48x64x64"', *lines]))
    (row,) = report("warm", "--target", "h100", "--dry-run", "--shape", "48x64x64", *shlex.split(" ".join(flags)))[
        "problems"
    ]
    assert calls_in(tmp_path / "a.toml") == [row["flags"]]
    assert set(re.split(" (?=--)", row["flags"])) == {"--shape 48x64x64", *flags}


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize(("function", "shape"), [(jitgemm.linear, (8, 8)), (jitgemm.conv2d, (8, 1, 1, 8))])
def test_gemms_names_for_its_operands_are_not_keywords_elsewhere(gpu, function, shape, name):
    on_host = np.ones(shape, np.float16)
    for x in (on_host, gpu.array(on_host)):
        with pytest.raises(jitgemm.ArgumentTypeError, match=f"unexpected keyword argument '{name}'"):
            function(x, x, **{name: x})
