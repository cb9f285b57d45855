"""The convolutions that `jitgemm bench` races."""

from jitgemm.spec.window import Pair
from jitgemm.workloads.convolutions import Convolution


def _same(batch: int, image: Pair, channels: int, filters: int, size: int, stride: int = 1) -> Convolution:
    return Convolution((batch, *image, channels), (filters, size, size, channels), stride, size // 2)


def _resnet50(batch: int) -> dict[str, Convolution]:
    """Each distinct layer of torchvision's, under the name of its first use."""
    found = {_same(batch, (224, 224), 3, 64, 7, 2): "conv1"}
    side, channels = 56, 64
    for number, (width, first_stride) in enumerate(((64, 1), (128, 2), (256, 2), (512, 2)), 1):
        for block, stride in enumerate((first_stride, 1)):
            before, after = (side, side), (side // stride, side // stride)
            layers = {
                "conv1": _same(batch, before, channels, width, 1),
                "conv2": _same(batch, before, width, width, 3, stride),
                "conv3": _same(batch, after, width, 4 * width, 1),
            }
            if not block:
                layers["downsample"] = _same(batch, before, channels, 4 * width, 1, stride)
            for name, layer in layers.items():
                found.setdefault(layer, f"layer{number}.{block}.{name}")
            side, channels = after[0], 4 * width
    return {name: layer for layer, name in found.items()}


SUITES = {
    "few-channels": {
        "540p 16 to 16": _same(1, (540, 960), 16, 16, 3),
        "540p 3 to 32": _same(1, (540, 960), 3, 32, 3),
        "540p 32 to 32": _same(1, (540, 960), 32, 32, 3),
        "540p 16 to 32, stride 2": _same(1, (540, 960), 16, 32, 3, 2),
        "360p 8 to 24, 5x5": _same(1, (360, 640), 8, 24, 5),
    },
    "resnet50": _resnet50(batch=32),
}
