"""Exact checks of conv2d, with NaN all round the inputs and guard bands round the output."""

import random

import jitgemm
from jitgemm.workloads.convolutions import Convolution
from tests.gpu.exact import GUARD, SENTINEL, dtype_of, expected_of, faults_in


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
    """torch's result on the host, as NHWC."""
    import torch

    operands = (each.double().permute(0, 3, 1, 2) for each in (x, weight))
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
    options |= {"alpha": 2, "beta": -3, "activation": "relu"} if terms else {}
    fields = {"out_dtype": out_dtype, "activation": options.get("activation")}
    problem = jitgemm.Problem.conv2d(x_shape, weight_shape, dtype, **steps, **fields)
    out_shape, nan = Convolution(x_shape, weight_shape, **steps).out_shape, float("nan")
    dtype, out_dtype = dtype_of(dtype), dtype_of(out_dtype or dtype)
    x, _ = surrounded(integers(*x_shape).to(dtype), nan, spare, shift)
    weight, _ = surrounded(integers(*weight_shape).to(dtype), nan, shift=shift)
    shapes = {"bias": weight_shape[:1], "c": out_shape} if terms else {}
    extras = {name: integers(*shape).to("cuda", dtype) for name, shape in shapes.items()}
    out, buffer = surrounded(torch.full(out_shape, nan, dtype=out_dtype), SENTINEL, (0, 0, out_spare))

    assert jitgemm.conv2d(x, weight, out=out, weight_layout="krsc", **extras, **steps, **options) is out
    faults = faults_in(out, buffer, expected_of(problem, {"a": x, "b": weight, **extras}, out, options))
    assert not faults, "\n".join(faults)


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
