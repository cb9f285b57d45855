"""A convolution's geometry. Pairs are (height, width)."""

from math import prod
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.text import shown

Pair = tuple[int, int]

STEPS = ("stride", "padding", "dilation")

# With these, every coordinate in a padded image fits 31 bits.
MAX_WINDOW_FIELD = 2**14
MAX_IMAGE_SIDE = 2**30


class Window(NamedTuple):
    """What makes `a` from images: a row is what one result's window covers, tap after tap, each with every channel."""

    channels: int
    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @property
    def taps(self) -> int:
        return prod(self.size)

    @property
    def span(self) -> Pair:
        """From its first tap to its last."""
        height, width = ((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))
        return height, width

    @property
    def is_pointwise(self) -> bool:
        """Whether the pixels are the rows of `a` as they lie."""
        return (self.size, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def distinct_share(self) -> float:
        """How much of `a` is left when each pixel counts once."""
        return prod(map(min, self.size, self.stride)) / self.taps

    def results(self, image: Pair) -> Pair:
        """The size of the output for an image. Raises if the window does not fit in it."""
        padded = [side + 2 * padding for side, padding in zip(image, self.padding, strict=True)]
        room = [side - span for side, span in zip(padded, self.span, strict=True)]
        if room[0] < 0 or room[1] < 0:  # min() would make torch.compile specialise on which side is longer
            raise ArgumentError(
                "the filter spans {}x{} pixels with its dilation, but the image has only {}x{} with its padding; "
                "add padding, or use a smaller filter or dilation".format(*self.span, *padded)
            )
        return room[0] // self.stride[0] + 1, room[1] // self.stride[1] + 1


def pair(name: str, value: Any, least: int, most: int = MAX_WINDOW_FIELD) -> Pair:
    """One integer stands for both sides."""
    sides = value if isinstance(value, (tuple, list)) else (value,)
    if len(sides) not in (1, 2) or isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be an integer, or two of them (height, width), not {shown(value)}")
    return checks.integer(name, sides[0], least, most), checks.integer(name, sides[-1], least, most)


def window_of(x: tuple[int, ...], weight: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> Window:
    """For the shapes of an NHWC input and a KRSC weight."""
    for name, shape, form in (("x", x, "[batch, height, width, C]"), ("weight", weight, "[K, height, width, C]")):
        if len(shape) != 4:
            raise ArgumentError(f"{name} must be {form}, but has shape {list(shape)}")
    if x[3] != weight[3]:
        raise ArgumentError(
            f"x {list(x)} has {x[3]} channels but weight {list(weight)} has {weight[3]}; {_ways_out(x, weight)}"
        )
    return Window(
        checks.integer("the number of channels", x[3], 1),
        pair("the filter's size", weight[1:3], 1),
        pair("stride", stride, 1),
        pair("padding", padding, 0),
        pair("dilation", dilation, 1),
    )


def channels_first_advice(*names: str) -> str:
    """For arrays whose shape has the channels second."""
    permuted = " and ".join(f"{name}.permute(0, 2, 3, 1).contiguous()" for name in names)
    return f"pass {permuted}, or give channels_last tensors to jitgemm.integrations.torch.conv2d"


def grouped_advice(groups: int) -> str:
    return (
        f"grouped convolution ({groups} groups) is not supported, so call conv2d once for each group, on its slice of "
        "x's channels and of the weight's filters"
    )


def _ways_out(x: tuple[int, ...], weight: tuple[int, ...]) -> str:
    """Each one that the shapes allow. A 3x3 filter of 3 channels fits either way round, so a wrong guess would pass."""
    ways = ["the last dimension of each counts the input's channels (NHWC and KRSC), so make them equal"]
    if x[1] == weight[1]:
        ways.append(f"If they are NCHW and KCRS, {channels_first_advice('x', 'weight')}")
    if x[1] == weight[3]:
        ways.append(f"If only x is NCHW, {channels_first_advice('x')}")
    if x[3] == weight[1]:
        ways.append("If only weight is KCRS, pass weight_layout='kcrs'")
    if groups := implied_groups(x[3], weight[3], weight[0]):
        ways.append(f"Note that {grouped_advice(groups)}")
    return ". ".join(ways)


def implied_groups(channels: int, filter_channels: int, filters: int) -> int | None:
    """How many groups would explain filters that have fewer channels than the input."""
    if not 0 < filter_channels < channels or channels % filter_channels:
        return None
    groups = channels // filter_channels
    return None if filters % groups else groups
