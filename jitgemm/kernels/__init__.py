"""The kernel families. Each is one module here, one folder of templates, and one line below."""

from jitgemm.kernels import patch, tcgen05, wgmma
from jitgemm.kernels.family import Family
from jitgemm.kernels.portable import Portable
from jitgemm.spec.traits import Traits

# In order of preference.
FAMILIES: dict[str, Family] = {
    "wgmma": wgmma,
    "tcgen05": tcgen05,
    "mma": Portable("mma"),
    "simt": Portable("simt"),
}

EVERY_FAMILY: dict[str, Family] = FAMILIES | {"patch": patch}

# The GEMM families whose loaders can make `a` from images.
_CONVOLVING = ("wgmma", "mma", "simt")


def families_for(traits: Traits) -> dict[str, Family]:
    """In order of preference. The patch kernels only convolve, and come first where channels are few."""
    if traits.k_parts > 1:
        return {"wgmma": wgmma}
    if not traits.window:
        return FAMILIES
    names = ("patch", *_CONVOLVING) if patch.is_preferred(traits) else (*_CONVOLVING, "patch")
    return {name: EVERY_FAMILY[name] for name in names}
