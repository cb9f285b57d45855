"""Exact checks of conv2d against torch's, with NaN all round the inputs and guard bands round the output."""

import random

import jitgemm
from tests.gpu.exact import GUARD, SENTINEL, dtype_of


def surrounded(values, fill, spare=(0, 0, 0), shift=0):
    """(`values` on the GPU, its whole buffer), with `spare` more lines, pixels and channels that hold `fill`."""
    import torch

    count, height, width, channels = values.shape
    whole = (count, height + spare[0], width + spare[1], channels + spare[2])
    buffer = torch.full((2 * GUARD + torch.Size(whole).numel(),), fill, device="cuda", dtype=values.dtype)
    view = buffer[GUARD + shift :][: torch.Size(whole).numel()].view(whole)[:, :height, :width, :channels]
    view.copy_(values)
    return view, buffer


def convolved(x, weight, **steps):
    """torch's result on the host, as NHWC. Either dtype holds these sums, but fp64 takes seconds on a video frame."""
    import torch

    dtype = torch.float32 if x.numel() > 2**22 else torch.float64
    operands = (each.to(dtype).permute(0, 3, 1, 2) for each in (x, weight))
    return torch.conv2d(*operands, **steps).permute(0, 2, 3, 1).float()


def check(
    x_shape,
    weight_shape,
    dtype="fp16",
    *,
    out_dtype=None,
    spare=(0, 0, 0),
    shift=0,
    out_spare=0,
    terms=False,
    stride=1,
    padding=0,
    dilation=1,
    **options,
):
    import torch

    generator = torch.Generator().manual_seed(sum(x_shape))

    def integers(*shape):
        return torch.randint(-2, 3, shape, generator=generator, dtype=torch.float32)

    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    x, weight, nan = integers(*x_shape), integers(*weight_shape), float("nan")
    expected = convolved(x, weight, **steps)
    dtype, out_dtype = dtype_of(dtype), dtype_of(out_dtype or dtype)
    if terms:
        bias, c = integers(weight_shape[0]), integers(*expected.shape)
        expected = (2 * expected - 3 * c + bias).relu()
        options |= {"bias": bias.to("cuda", dtype), "c": c.to("cuda", dtype), "alpha": 2, "beta": -3}
        options |= {"activation": "relu"}
    x, weight = surrounded(x.to(dtype), nan, spare, shift)[0], surrounded(weight.to(dtype), nan, shift=shift)[0]
    out, buffer = surrounded(torch.full(expected.shape, nan, dtype=out_dtype), SENTINEL, (0, 0, out_spare))

    assert jitgemm.conv2d(x, weight, out=out, weight_layout="krsc", **steps, **options) is out
    wrong = (out.cpu() != expected.to(out_dtype)).nonzero()
    assert not len(wrong), f"{len(wrong)} of {out.numel()} are wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
    out.fill_(SENTINEL)
    assert (buffer.cpu() == SENTINEL).all(), "elements outside out were written"


def drawn(seed):
    """The arguments of `check` for a random layer, with the family that takes it in turn."""
    draw = random.Random(seed)
    kernel = ("patch", "wgmma", "mma", None, "patch", "wgmma", None, "simt")[seed % 8]
    dtype = draw.choice(("fp16", "bf16", "fp32"))
    channels = draw.choice(
        {"patch": (1, 2, 3, 4, 5, 6, 8, 12, 16), "wgmma": (8, 24, 64, 64, 96, 128)}.get(kernel, (1, 3, 7, 20, 32, 64))
    )

    def both(*choices):
        return draw.choice(choices), draw.choice(choices)

    size, dilation, padding = both(1, 2, 3, 3, 5), both(1, 1, 1, 2, 3), both(0, 1, 1, 2, 4)
    least = (max(1, (taps - 1) * step + 1 - 2 * pad) for taps, step, pad in zip(size, dilation, padding, strict=True))
    image = [side + draw.choice((0, draw.randrange(12), draw.randrange(50), draw.randrange(50))) for side in least]
    is_odd = kernel != "wgmma" and draw.random() < 0.3
    return {
        "x_shape": (draw.randint(1, 4), *image, channels),
        "weight_shape": (draw.choice((1, 5, 8, 16, 24, 40, 64, 72, 136)), *size, channels),
        "dtype": dtype,
        "out_dtype": draw.choice((dtype, dtype, "fp32", "bf16")),
        "stride": both(1, 1, 2, 3),
        "padding": padding,
        "dilation": dilation,
        "spare": draw.choice(((0, 0, 0), (1, 2, 1 if is_odd else 8))),
        "shift": int(is_odd),
        "out_spare": draw.choice((0, 0, 8, 3)),
        "terms": draw.random() < 0.4,
        "tf32": kernel != "simt",
        "sm_count": draw.choice((None, None, 1, 5)),
        "config": jitgemm.Config(kernel=kernel),
    }
