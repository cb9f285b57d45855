"""The kernel families. Each is one module here, one folder of templates, and one line below."""

from jitgemm.kernels import tcgen05, wgmma
from jitgemm.kernels.family import Family
from jitgemm.kernels.portable import Portable

# In order of preference.
FAMILIES: dict[str, Family] = {
    "wgmma": wgmma,
    "tcgen05": tcgen05,
    "mma": Portable("mma"),
    "simt": Portable("simt"),
}
