"""The family for convolutions with few channels: mma.sync on a patch of the image that stays in shared memory."""

from typing import Any

from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Kernel, SearchSpace, columns_of
from jitgemm.kernels.patch import cost
from jitgemm.kernels.patch.candidates import layouts
from jitgemm.kernels.patch.layout import Layout
from jitgemm.kernels.patch.rules import RULES as RULES
from jitgemm.kernels.portable import Portable, instructions
from jitgemm.kernels.shared_rules import legal
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits
from jitgemm.text import times

# The other families waste part of each line on narrower pixels. They make up for that sooner where filters are many.
_FEW_CHANNELS_BYTES = {False: 64, True: 112}


def is_preferred(traits: Traits) -> bool:
    assert traits.window
    return traits.window.channels * DTYPES[traits.dtype].bytes <= _FEW_CHANNELS_BYTES[traits.few_filters]


def refusal(traits: Traits, target: Target) -> str | None:
    if not traits.window:
        return "the patch kernels only convolve, and a 1x1 filter with no stride or padding makes a plain GEMM"
    if traits.gated:
        return f"the patch kernels have no {traits.gating}"
    return Portable("mma").refusal(traits, target)


def search_space(traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    passing = legal(list(layouts(traits, target, wanted)), RULES, wanted)
    return SearchSpace(passing, columns_of(list(map(cost.features, passing))), cost.model_for(target))


def kernel(traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
    layout = Layout(traits, target, config)
    name = f"jitgemm_patch_{traits.dtype}_{times(layout.tile)}_warp{times(layout.warp_tile)}_stages{layout.stages}"
    constants = {"tma_store": False} | instructions.constants(traits.dtype, traits.dtype, layout.instruction)
    fields: dict[str, Any] = {"arch": target.arch, "template": "patch/kernel.cu.j2", "patch": layout.patch}
    return Kernel.of(layout, sizes, name, _LAYOUT_CONSTANTS, constants, **fields)


_LAYOUT_CONSTANTS = (
    *("tile", "warp_tile", "threads", "ctas_per_sm", "stages", "stage_bytes", "asynchronous"),
    *("patch", "halo", "pitch", "pixel_words", "steps", "a_vector", "b_vector", "out_vector"),
)
