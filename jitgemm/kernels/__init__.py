"""The kernel families. Each is one module here, one folder of templates, and one line below."""

from jitgemm.kernels import wgmma
from jitgemm.kernels.family import Family

# In order of preference.
FAMILIES: dict[str, Family] = {
    "wgmma": wgmma,
}
