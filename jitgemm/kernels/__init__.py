"""The kernel families. Each is one module here, one folder of templates, and one line below."""

from jitgemm.kernels import patch, wgmma
from jitgemm.kernels.family import Family
from jitgemm.kernels.portable import Portable
from jitgemm.spec.problem import Traits

# In order of preference.
FAMILIES: dict[str, Family] = {
    "wgmma": wgmma,
    "mma": Portable("mma"),
    "simt": Portable("simt"),
}

EVERY_FAMILY: dict[str, Family] = FAMILIES | {"patch": patch}


def families_for(traits: Traits) -> dict[str, Family]:
    """In order of preference. The patch kernels only convolve, and come first where channels are few."""
    if not traits.window:
        return FAMILIES
    return {"patch": patch, **FAMILIES} if patch.is_preferred(traits) else EVERY_FAMILY
