"""The parts in which a batch-invariant sum over K is made.

Few rows of a narrow weight make too few tiles to fill the GPU, unless K is split. So such a weight's K is cut at the
same places for every M. Either each part has a CTA of its own, or one CTA sums them in turn, which gives the same bits.
"""

from jitgemm.kernels.arguments import Sizes
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.traits import Traits

PART_UNIT = 256  # of K. A part begins at a multiple of it, and so at a step of any tile that divides it

# (parts, most N, least K). These keep an H100's worst M nearest to the time that it takes with a free choice of split.
_CUTS = ((8, 384, 6144), (4, 1024, 2048), (4, 1536, 4096), (2, 2560, 6144))


def parts_for(traits: Traits, sizes: Sizes) -> int:
    """Other kernels have no registers for a second set of sums, or have enough tiles."""
    is_plain = DTYPES[traits.dtype].bytes == 2 and not (traits.b_format or traits.grouping or traits.window)
    if not is_plain or sizes.n is None or sizes.k is None:
        return 1
    return next((parts for parts, most_n, least_k in _CUTS if sizes.n <= most_n and sizes.k >= least_k), 1)
