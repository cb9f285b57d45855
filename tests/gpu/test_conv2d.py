import pytest

import jitgemm
from jitgemm import Config
from tests.gpu.exact import integers
from tests.gpu.exact_convolution import check, convolved, drawn
from tests.gpu.test_portable import pose_as


@pytest.mark.parametrize("seed", range(48))
def test_a_random_layer_matches_torch(seed):
    check(**drawn(seed))


@pytest.mark.parametrize("kernel", ["patch", "mma"])
@pytest.mark.parametrize(
    ("tile", "warp_tile"),
    [
        ((128, 16, 16), (128, 16, 16)),
        ((128, 16, 16), (32, 16, 16)),
        ((128, 32, 16), (32, 32, 16)),
        ((128, 32, 16), (64, 32, 16)),
    ],
)
def test_narrow_tiles_are_right_on_a_video_frame(kernel, tile, warp_tile):
    check((1, 540, 960, 16), (16, 3, 3, 16), padding=1, config=Config(kernel=kernel, tile=tile, warp_tile=warp_tile))


@pytest.mark.parametrize(
    "config",
    [
        Config(kernel="wgmma", tile=(128, 64, 64), cluster=(1, 2), swap_ab=False),
        Config(kernel="wgmma", tile=(128, 64, 64), cluster=(2, 1), swap_ab=True),
        Config(kernel="wgmma", tile=(64, 64, 64), cluster=(2, 2)),
        Config(kernel="wgmma", tile=(384, 64, 64), cluster=(1, 1)),
        Config(kernel="wgmma", tile=(64, 32, 128), split_k=3),
        Config(kernel="mma", split_k=3),
        Config(kernel="mma", stream_k=True),
        Config(kernel="patch", tile=(64, 16, 16), stages=4),
    ],
    ids=repr,
)
def test_clusters_tall_tiles_and_shared_k_are_right(config):
    check((3, 23, 17, 64), (136, 3, 3, 64), padding=1, config=config, sm_count=12)


@pytest.mark.parametrize(
    "steps",
    [
        {"stride": (8, 7), "padding": (127, 120), "dilation": (63, 60)},
        {"stride": 9, "padding": 1},
        {"stride": 5, "padding": (128, 0), "dilation": (64, 1)},
    ],
    ids=repr,
)
def test_steps_at_and_beyond_the_limits_of_tma_are_right(steps):
    check((2, 30, 31, 64), (32, 3, 3, 64), **steps)


def test_the_stem_of_resnet_is_right():
    check((4, 224, 224, 3), (64, 7, 7, 3), stride=2, padding=3)


@pytest.mark.parametrize("spare", [(0, 0, 0), (1, 1, 0)])
def test_a_pointwise_filter_is_right_on_whole_and_cropped_images(spare):
    check((2, 9, 11, 64), (40, 1, 1, 64), spare=spare)


@pytest.mark.parametrize("channels", [3, 16, 72])
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "fp16"), ("sm_80", "bf16")])
def test_kernels_for_older_gpus(cache_dir, monkeypatch, arch, dtype, channels):
    pose_as(arch, monkeypatch)
    check((2, 37, 41, channels), (24, 3, 3, channels), dtype, padding=1, terms=True)


@pytest.mark.parametrize(("kernel", "channels"), [("patch", 3), ("mma", 3), ("wgmma", 24)])
def test_a_nan_reaches_only_the_windows_that_cover_it(torch, kernel, channels):
    x = torch.ones(1, 20, 20, channels, device="cuda", dtype=torch.float16)
    x[0, 9, 9, 0] = torch.nan
    config = Config(kernel=kernel, tile=(64, 32, 128) if kernel == "wgmma" else None)
    result = jitgemm.conv2d(
        x, torch.ones_like(x[:, :3, :3]).repeat(8, 1, 1, 1), weight_layout="krsc", padding=1, config=config
    )
    expected = torch.zeros_like(result, dtype=torch.bool)
    expected[0, 8:11, 8:11] = True
    assert torch.equal(result.isnan(), expected)


@pytest.mark.parametrize("channels", [16, 64])
def test_an_image_has_the_same_bits_in_any_batch_and_under_any_cap(torch, channels):
    x = torch.randn(40, 28, 28, channels, device="cuda", dtype=torch.float16)
    weight = torch.randn(32, 3, 3, channels, device="cuda", dtype=torch.float16)
    whole = jitgemm.conv2d(x, weight, padding=1, batch_invariant=True)
    assert torch.equal(jitgemm.conv2d(x[7:8], weight, padding=1, batch_invariant=True, sm_count=3), whole[7:8])


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_a_broadcast_batch_and_swiglu_are_right(torch, kernel):
    x = torch.randn(1, 12, 12, 64, device="cuda", dtype=torch.float16).expand(3, -1, -1, -1)
    weight = torch.randn(64, 3, 3, 64, device="cuda", dtype=torch.float16) / 24
    gate, up = torch.conv2d(*(each.cpu().double().permute(0, 3, 1, 2) for each in (x, weight))).chunk(2, 1)
    result = (
        jitgemm.conv2d(x, weight, activation="swiglu", config=Config(kernel=kernel)).cpu().double().permute(0, 3, 1, 2)
    )
    torch.testing.assert_close(result, torch.nn.functional.silu(gate) * up, rtol=2e-3, atol=2e-3)


def test_a_channels_last_layer_trains_as_torch_does(torch):
    from jitgemm.integrations.torch import conv2d

    shapes = ((2, 16, 13, 11), (24, 16, 3, 3))
    exact = [torch.randint(-1, 2, shape).double().to(memory_format=torch.channels_last) for shape in shapes]
    results = []
    for function, leaves in ((conv2d, [each.to("cuda", torch.float32) for each in exact]), (torch.conv2d, exact)):
        result = function(*(each.requires_grad_() for each in leaves), None, 2, 1)
        results.append([each.cpu().double() for each in (result, *torch.autograd.grad(result.sum(), leaves))])
    torch.testing.assert_close(*results, rtol=0, atol=0.01)


@pytest.mark.parametrize("channels", [3, 64])
def test_tuning_checks_and_races_a_convolution(channels, cache_dir):
    problem = jitgemm.Problem.conv2d((4, 40, 30, channels), (32, 3, 3, channels), "fp16", stride=2, padding=1)
    report = jitgemm.tune(problem, config=Config(tile=(64, 32, 16 if channels == 3 else 64), split_k=1))
    assert not report.failures
    assert len(report.results[0].timings) > 1


@pytest.mark.timeout(60, method="thread")  # a signal cannot interrupt a wait for the GPU
def test_an_input_of_more_than_2_to_the_31_elements_is_right(torch):
    """Only the last image lies that far in, and the others are zeros, so an offset that wraps shows."""
    x = torch.zeros(33, 1024, 1024, 64, device="cuda", dtype=torch.float16)
    x[-1:], weight = integers(1, 1024, 1024, 64, dtype="fp16"), integers(16, 3, 3, 64, dtype="fp16")
    last_lines = convolved(x[-1:, -10:].cpu(), weight.cpu(), stride=2, padding=1)[0, 1:]
    out = x.new_empty(33, 512, 512, 16)
    for kernel in ("wgmma", "mma", "patch"):
        jitgemm.conv2d(x, weight, out=out.fill_(torch.nan), stride=2, padding=1, config=Config(kernel=kernel))
        assert torch.equal(out[-1, -4:].cpu().float(), last_lines), kernel
        assert not out[:-1].any(), kernel
