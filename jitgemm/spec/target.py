"""The GPU that a kernel is planned for."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.text import shown


@dataclass(frozen=True)
class Target:
    """All that planning knows of a GPU. Cards with equal targets can run each other's kernels and plans."""

    arch: str
    sm_count: int
    card: str | None = field(default=None, compare=False)
    """The model whose tuning results and self-test verdict apply."""
    tuned: bool = field(default=True, compare=False, repr=False)
    """False to plan as if there were no tuning results."""

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def smem_per_sm(self) -> int:
        """Bytes of shared memory. An architecture that is not listed has at least the default."""
        return {75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228}.get(self.capability, 100) * 1024

    def smem_per_cta(self, ctas_per_sm: int = 1) -> int:
        """From Ampere on, the driver keeps 1 KB of each CTA's share."""
        return self.smem_per_sm // ctas_per_sm - (1024 if self.capability >= 80 else 0)

    def __str__(self) -> str:
        return f"{self.arch}:{self.sm_count}"


_TARGETS = {
    "h100": Target("sm_90a", 132),
    "h100-nvl": Target("sm_90a", 132),
    "h100-pcie": Target("sm_90a", 114),
    "h200": Target("sm_90a", 132),
    "h800": Target("sm_90a", 132),
    "gh200": Target("sm_90a", 132),
    "h20": Target("sm_90a", 78),
    "t4": Target("sm_75", 40),
    "a100": Target("sm_80", 108),
    "a10": Target("sm_86", 72),
    "l4": Target("sm_89", 58),
    "rtx5090": Target("sm_120", 170),
    "l40s": Target("sm_89", 142),
    "b200": Target("sm_100a", 148),
    "gb200": Target("sm_100a", 152),
    "b300": Target("sm_103", 148),
    "gb300": Target("sm_103", 152),
}
CARDS = {card: replace(target, card=card) for card, target in _TARGETS.items()}

# Words of a device's name that do not set a model apart: its brand, its memory and its socket.
_UNTELLING = re.compile(r"nvidia|tesla|geforce|[0-9]+gb?|hbm[0-9]e?|sxm[0-9]?")


def target_of(capability: int, sm_count: int) -> Target:
    """The target for a compute capability written as one number, such as 90."""
    # wgmma and tcgen05 exist only under the architecture-specific names. On sm_103, only tcgen05's kernels take one.
    return Target(f"sm_{capability}a" if capability in (90, 100) else f"sm_{capability}", sm_count)


def named(target: Target, device_name: str) -> Target:
    """The target of a detected GPU, with the card that the driver's name for it stands for."""
    found = re.findall(r"[a-z0-9]+", device_name.lower().replace("rtx ", "rtx"))
    words = [word for word in found if not _UNTELLING.fullmatch(word)] or ["gpu"]
    whole = "-".join(words)[:64]
    return replace(target, card=next((card for card in (whole, words[0]) if CARDS.get(card) == target), whole))


def parse_target(value: Any) -> Target:
    text = str(value).strip().lower()
    if text in CARDS:
        return CARDS[text]
    if match := re.fullmatch(r"sm_([0-9]{2,3})a?:([1-9][0-9]{0,2})", text):
        return target_of(int(match[1]), int(match[2]))
    raise ArgumentError(
        f"target must be a card ({', '.join(CARDS)}) or an architecture and SM count such as sm_90a:114, not "
        f"{shown(value)}"
    )
