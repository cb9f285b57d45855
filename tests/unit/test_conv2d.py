"""conv2d from its arguments to its launch, and through the commands. The kernels' own tests need a GPU."""

import json
import random
import shlex
from pathlib import Path

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.bench.suites import suites
from jitgemm.cli import main
from tests.unit.arrays import integers

FRAME = Problem.conv2d((1, 540, 960, 16), (16, 3, 3, 16), "fp16", padding=1)
FRAME_FLAGS = "--conv 1x540x960x16 16x3x3x16 --padding 1 --dtype fp16 --target h100"


def reference(x, weight, **steps):
    torch = pytest.importorskip("torch")
    operands = (torch.from_numpy(each.astype(float)).permute(0, 3, 1, 2) for each in (x, weight))
    return torch.conv2d(*operands, **steps).permute(0, 2, 3, 1).numpy()


@pytest.fixture
def command(capsys):
    def run(line):
        status, printed = main(shlex.split(line)), capsys.readouterr()
        return status, printed.err if status else printed.out

    return run


@pytest.mark.parametrize("seed", range(24))
def test_a_random_layer_matches_torch(gpu, seed):
    draw = random.Random(seed)
    channels, size = draw.choice((1, 3, 16, 40, 64)), (draw.randint(1, 3), draw.randint(1, 3))
    steps = {
        name: (draw.randint(low, 3), draw.randint(low, 2))
        for name, low in (("stride", 1), ("padding", 0), ("dilation", 1))
    }
    whole = integers(draw.randint(1, 3), 12, 11, channels + 8, seed=seed)
    x = whole[:, : draw.randint(7, 12), : draw.randint(7, 11), draw.choice((0, 0, 1)) :][..., :channels]
    x = x[:, :: draw.choice((1, 1, -1))]
    weight, bias = integers(10, *size, channels), integers(10)
    result = jitgemm.conv2d(*map(gpu.array, (x, weight, bias)), out_dtype="fp32", activation="relu", **steps)
    assert (gpu.read(result) == np.maximum(reference(x, weight, **steps) + bias, 0)).all()


def test_numpy_arrays_and_a_residual(gpu):
    x, weight, c = integers(2, 6, 5, 8), integers(16, 3, 3, 8), integers(2, 6, 5, 16)
    assert (jitgemm.conv2d(x, weight, padding=[1, 1], c=c, beta=2) == reference(x, weight, padding=1) + 2 * c).all()


def test_the_result_can_be_a_slice_of_channels(gpu):
    x, weight, both = integers(2, 6, 5, 64), integers(16, 3, 3, 64), np.zeros((2, 4, 3, 32), np.float16)
    jitgemm.conv2d(gpu.array(x), gpu.array(weight), out=gpu.array(both[..., 16:]))
    assert (both[..., 16:] == reference(x, weight)).all()
    assert not both[..., :16].any()


@pytest.mark.parametrize(("images", "filters"), [(0, 8), (2, 0)])
def test_an_empty_result_launches_nothing(gpu, images, filters):
    assert jitgemm.conv2d(integers(images, 5, 5, 8), integers(filters, 3, 3, 8)).shape == (images, 3, 3, filters)
    arrays = (gpu.array(integers(2, 5, 5, 8)[:images]), gpu.array(integers(8, 3, 3, 8)[:filters]))
    assert jitgemm.conv2d(*arrays).shape == (images, 3, 3, filters)
    assert not gpu.launches


X, WEIGHT = integers(2, 6, 6, 8), integers(4, 3, 3, 8)


@pytest.mark.parametrize(
    ("x", "weight", "options", "words"),
    [
        (X, integers(4, 3, 3, 5), {}, "has 8 channels but weight .* has 5.*make them equal"),
        (X, integers(4, 3, 3, 4), {}, r"grouped convolution \(2 groups\).*once for each group"),
        (X, WEIGHT, {"groups": 4}, r"grouped convolution \(4 groups\)"),
        (integers(2, 3, 6, 6), integers(4, 3, 3, 3), {}, r"NCHW and KCRS, pass x.permute\S* 2, 3, 1.* and weight.perm"),
        (integers(2, 8, 6, 6), WEIGHT, {}, "only x is NCHW, pass x.permute"),
        (X, integers(4, 8, 3, 3), {}, "KCRS, pass weight_layout=.kcrs."),
        (X[..., :3], integers(3, 3, 3, 1), {}, r"make them equal.*grouped convolution \(3 groups\)"),
        (integers(2, 8, 6, 6).transpose(0, 2, 3, 1), WEIGHT, {}, r"as in NCHW; pass x.contiguous\(\)"),
        (X, integers(4, 8, 3, 3).transpose(0, 2, 3, 1), {}, r"as in KCRS.*; pass weight.contiguous\(\)"),
        (X[..., :3], WEIGHT[..., :3], {}, r"or a slice; pass weight.contiguous\(\)"),
        (X[..., :3], integers(4, 3, 3, 3).transpose(0, 3, 1, 2), {}, "is the channels, pass weight.permute"),
        (X, WEIGHT, {"dilation": 4, "padding": 1}, "spans 9x9 pixels.*only 8x8.*add padding"),
        (X[0], WEIGHT, {}, r"x must be \[batch, height, width, C\]"),
        (X, WEIGHT, {"stride": 0}, "stride must be at least 1"),
        (X, WEIGHT, {"stride": 1.0}, "stride must be an integer"),
        (X, WEIGHT, {"padding": -1}, "padding must be at least 0"),
        (X, WEIGHT, {"padding": "same"}, "padding must be an integer, or two"),
        (X, WEIGHT, {"dilation": (1, 1, 1)}, "dilation must be an integer, or two"),
        (X, WEIGHT, {"padding": 2**20}, "padding must be at most"),
        (X, WEIGHT, {"bias": integers(8)}, r"bias must have shape \[N\] = \[4\]"),
        (X, WEIGHT, {"out": integers(2, 6, 6, 4)}, r"result's shape \[2, 4, 4, 4\]"),
        (X.astype(np.int8), WEIGHT.astype(np.int8), {}, "convolutions take bf16, fp16, fp32"),
    ],
)
def test_a_mistake_is_named_without_a_gpu(no_gpu, x, weight, options, words):
    with pytest.raises(jitgemm.Error, match=words):
        jitgemm.conv2d(x, weight, **options)


def test_an_out_that_is_cropped_or_is_the_input_is_refused(gpu):
    x, weight = gpu.array(X), gpu.array(integers(8, 3, 3, 8))
    with pytest.raises(jitgemm.UnsupportedError, match="evenly spaced"):
        jitgemm.conv2d(x, weight, out=gpu.array(integers(2, 6, 6, 8)[:, :4, :4]))
    with pytest.raises(jitgemm.UnsupportedError, match="the result's whole shape"):
        jitgemm.conv2d(x, weight, c=gpu.array(integers(2, 1, 1, 8)))
    with pytest.raises(jitgemm.ArgumentError, match="out overlaps x"):
        jitgemm.conv2d(x, weight, padding=1, out=x)


@pytest.mark.parametrize(
    ("channels", "size", "fields", "card", "kernel"),
    [
        (16, 3, {}, "h100", "patch"),
        (3, 7, {"stride": 2}, "t4", "patch"),
        (48, 3, {}, "h100", "patch"),
        (64, 3, {}, "h100", "wgmma"),
        (64, 3, {}, "a100", "mma"),
        (64, 3, {}, "b200", "mma"),
        (65, 3, {}, "h100", "mma"),
        (64, 3, {"stride": 9}, "h100", "mma"),
        (64, 3, {"padding": 128}, "h100", "mma"),
        (3, 3, {"dilation": 100}, "h100", "mma"),
        (16, 3, {"dtype": "fp32"}, "h100", "simt"),
        (16, 3, {"dtype": "bf16"}, "t4", "simt"),
    ],
)
def test_a_layer_gets_the_family_that_suits_it(channels, size, fields, card, kernel):
    problem = Problem.conv2d((8, 224, 224, channels), (64, size, size, channels), **{"dtype": "fp16"} | fields)
    assert jitgemm.plan(problem, target=card).config.kernel == kernel


def test_a_pointwise_filter_is_a_plain_gemm():
    assert Problem.conv2d((2, 5, 7, 64), (32, 1, 1, 64)) == Problem(70, 32, 64)


@pytest.mark.parametrize("size", [1, 3])
def test_a_plan_takes_images_and_checks_them(gpu, size):
    x, weight, out = integers(2, 6, 5, 16), integers(8, size, size, 16), integers(2, 6, 5, 8)
    plan = jitgemm.plan(Problem.conv2d(x.shape, weight.shape, "fp16", padding=size // 2))
    for passed in (gpu.array, lambda host: gpu.array(host).pointer):
        out[...] = 0
        plan(passed(x), passed(weight), passed(out))
        assert (out == reference(x, weight, padding=size // 2)).all()
    with pytest.raises(jitgemm.ArgumentError, match="this plan is for"):
        plan(gpu.array(x[:1]), gpu.array(weight), gpu.array(out[:1]))
    with pytest.raises(jitgemm.ArgumentError, match="this plan"):
        plan(gpu.array(integers(2, 6, 5, 17)[..., :16]), gpu.array(weight), gpu.array(out))


@pytest.mark.parametrize("filters", [5, 8])
def test_a_plan_reads_the_address_of_a_weight_in_the_layout_of_its_problem(gpu, filters):
    x, stored, out = integers(2, 6, 5, 16), integers(3, 3, 16, filters), integers(2, 4, 3, filters)
    weight = stored.transpose(3, 0, 1, 2)
    plan = jitgemm.plan(Problem.conv2d(x.shape, weight.shape, "fp16", layout_b="row"))
    plan(*(gpu.array(each).pointer for each in (x, stored, out)))
    assert (out == reference(x, weight)).all()


@pytest.mark.parametrize("channels", [3, 64])
def test_one_warming_serves_every_batch_image_and_cap(gpu, command, monkeypatch, channels):
    status, text = command(f"warm --conv all 8x3x3x{channels} --padding 1 --dtype fp16 --target h100 --json")
    assert status == 0
    assert json.loads(text)["kernels"] <= 32
    compiles = jitgemm.stats().compiles
    for shape, sm_count in (((1, 1, 1), None), ((3, 17, 40), 1), ((2, 90, 70), 100), ((7, 5, 3), None)):
        jitgemm.conv2d(integers(*shape, channels), integers(8, 3, 3, channels), padding=1, sm_count=sm_count)
    assert jitgemm.stats().compiles == compiles


def test_a_manifest_with_a_pointwise_window_warms_whole_and_cropped_images(gpu, tmp_path):
    (tmp_path / "layers.toml").write_text('[[problem]]\nshape = "allx8x64"\nwindow = "1x1"\nimage = 56\ndtype = "fp16"')
    jitgemm.warm(tmp_path / "layers.toml")
    compiles, x = jitgemm.stats().compiles, integers(2, 6, 6, 64)
    for images in (x, x[:, :5, :5]):
        jitgemm.conv2d(gpu.array(images), gpu.array(integers(8, 1, 1, 64)))
    assert jitgemm.stats().compiles == compiles


def test_the_steps_of_a_conv_leave_other_inputs_alone(fake_compiler, command):
    status, text = command("warm --conv all 8x3x3x8 --padding 1 --shape 64x64x64 --target h100 --dry-run --json")
    assert status == 0
    assert text.count("--padding") == 1


def test_a_released_recording_of_a_convolution_still_warms_it(gpu):
    jitgemm.warm(Path(__file__).parent / "released" / "recording" / "v1-convolution.jsonl")
    compiles = jitgemm.stats().compiles
    jitgemm.conv2d(integers(3, 20, 30, 3), integers(8, 3, 2, 3), stride=(2, 1), padding=1, dilation=(1, 2))
    assert jitgemm.stats().compiles == compiles


def test_a_cap_bounds_the_grid(gpu):
    jitgemm.conv2d(integers(1, 64, 64, 8), integers(8, 3, 3, 8), sm_count=3)
    assert gpu.launches[-1].ctas == 3


def test_the_config_of_a_large_batch_can_be_given_back():
    problem = Problem.conv2d((64, 1024, 1024, 16), (16, 3, 3, 16))
    config = jitgemm.plan(problem, target="h100").config
    assert jitgemm.plan(problem, target="h100", config=config).config == config


def test_patches_cover_the_image(fake_compiler):
    found = jitgemm.explain(FRAME, target="h100", config=Config(kernel="patch", tile=(128, 16, 16)))
    assert f"{68 * 60:,} tiles of 128x16, each a patch of 8x16 pixels" in str(found)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"tile": (128, 16, 32)}, "one-step"),
        ({"tile": (1024, 16, 16), "stages": 8}, "shared-memory"),
        ({"tile": (128, 16, 16), "warp_tile": (48, 16, 16)}, "warp-tile-divides"),
        ({"tile": (128, 8, 16)}, "whole-fragments"),
        ({"warp_tile": (128, 64, 16)}, "registers"),
        ({"split_k": 2}, "whole-k"),
        ({"cluster": (2, 1)}, "no-cluster"),
    ],
)
def test_a_patch_config_is_refused_by_the_rule_that_it_breaks(fields, rule):
    with pytest.raises(jitgemm.ConfigError) as raised:
        jitgemm.plan(FRAME, target="h100", config=Config(kernel="patch", **fields))
    assert raised.value.rules == (rule,)


def test_the_patch_kernels_refuse_a_gemm():
    with pytest.raises(jitgemm.UnsupportedError, match="only convolve"):
        jitgemm.plan(Problem(64, 64, 64), target="h100", config=Config(kernel="patch"))


def test_configs_lists_every_family_that_can_serve(command):
    status, text = command(f"configs {FRAME_FLAGS} --json")
    assert status == 0
    assert {config["kernel"] for config in json.loads(text)} == {"patch", "wgmma", "mma", "simt"}


def test_explain_counts_each_pixel_once(fake_compiler, command):
    status, text = command(f"explain {FRAME_FLAGS}")
    assert status == 0
    assert "1x540x960x16 convolved with 16x3x3x16" in text
    assert "memory: the bytes take at least 9.9 us" in text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("configs --conv 1x8x8x4 4x3x3x8", "has 4 channels"),
        ("configs --conv 8x8x4 4x3x3x4", "must be 4 integers"),
        ("configs --conv all 4x3x3x4", "one size of input"),
        ("configs --conv 1x8x8x4 4x3x3x4 --stride 2.5", "whole numbers"),
        ("configs --conv 1x8x8x4 4x3x3x4 --window 3x3", "leave them out"),
        ("configs --conv 1x8x8x4 4x3x3x4 --batch 2", "counts its images in M"),
        ("configs --conv 1x8x8x4 4x1x1x4 --batch 2", "counts its images in M"),
        ("configs --conv 1x8x8x4 4x1x1x4 --dtype int8", "convolutions take"),
        ("configs --shape 64x4x36 --padding 1", "needs both window and image"),
        ("configs --shape 64x4x35 --window 3 --image 8", "9 taps times the channels"),
        ("warm --conv 1x2x2x4 4x3x3x4", "add padding"),
    ],
)
def test_a_bad_command_says_why(command, line, words):
    status, text = command(f"{line} --target h100")
    assert status == 2
    assert words in text


def test_resnet50_has_its_23_distinct_layers():
    layers = [case.convolution for case in suites()["resnet50"]]
    assert len(set(layers)) == 23
    assert layers[-1].out_shape == (32, 7, 7, 512)
