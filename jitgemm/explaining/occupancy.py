"""How many CTAs fit on one SM, by each resource, as the driver counts them."""

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.target import Target

_WARP = 32

# An SM's registers lie in four banks, one for each scheduler, and a warp takes whole units from one.
_BANKS, _BANK_REGISTERS, _REGISTER_UNIT = 4, 16384, 256

# By compute capability: the most (warps, CTAs) that an SM holds.
_SLOTS = {75: (32, 16), 80: (64, 32), 89: (48, 24), 90: (64, 32), 100: (64, 32), 103: (64, 32), 120: (48, 24)}
_OTHER_SLOTS = (48, 16)


def ctas_by_resource(target: Target, threads: int, registers: int, smem_bytes: int) -> dict[str, int]:
    """The least of these is the occupancy. A resource that the kernel does not use is left out."""
    warps = ceil_div(threads, _WARP)
    most_warps, most_ctas = _SLOTS.get(target.capability, _OTHER_SLOTS)
    smem_unit = 128 if target.capability >= 80 else 256
    reserved = target.smem_per_sm - target.smem_per_cta()
    limits = {}
    if smem := ceil_div(smem_bytes + reserved, smem_unit) * smem_unit:
        limits["shared memory"] = target.smem_per_sm // smem
    if per_warp := ceil_div(registers * _WARP, _REGISTER_UNIT) * _REGISTER_UNIT:
        limits["registers"] = _BANK_REGISTERS // per_warp * _BANKS // warps
    return limits | {"threads": most_warps // warps, "CTA slots": most_ctas}
