"""Keeps the one family that has never run on a GPU from being chosen, until the self-test has passed on that model.

Like the tuning results, the verdict and the variable are read once, so a process plans alike from start to end.
"""

import hashlib
from pathlib import Path

from jitgemm import process, settings
from jitgemm.jit import toolchain
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder, cache_roots
from jitgemm.jit.cache.kinds import VERDICTS
from jitgemm.kernels import tcgen05
from jitgemm.kernels.family import template_named
from jitgemm.planning.results import gpu_name
from jitgemm.process import warn_once
from jitgemm.spec.target import Target

FAMILY = "tcgen05"

_PACKAGE = Path(__file__).parent.parent
_VOUCHED_FOR = ("dispatch", "jit", "kernels", "kernels/tcgen05", "planning", "spec")


def applies_to(target: Target) -> bool:
    return target.capability in tcgen05.ARCHS


def is_enabled(target: Target) -> bool:
    if not applies_to(target):
        return False
    return bool(_verdict(_name_for(target))) if settings.tcgen05() is None else bool(settings.tcgen05())


def why_disabled(target: Target) -> str:
    if settings.tcgen05() is False:
        return "JITGEMM_TCGEN05 turns them off"
    if _verdict(_name_for(target)) is False:
        return f"`jitgemm selftest` found them at fault on {target.card}"
    return (
        f"they have not passed the self-test on {target.card or target} with this release and NVRTC; to enable them, "
        f"run `jitgemm selftest` on that GPU, or set JITGEMM_TCGEN05=1"
    )


def announce(target: Target) -> None:
    """For a call that the family could have served. Whoever has set the variable needs no telling."""
    if settings.tcgen05() is None:
        warn_once(f"using the portable kernels instead of the {FAMILY} ones: {why_disabled(target)}")


def record(target: Target, passed: bool) -> None:
    VERDICTS.write({"gpu": gpu_name(target), "family": FAMILY, "sources": sources(target), "passed": passed})
    _verdict.forget()


@process.once
def sources(target: Target) -> str:
    """A digest of what a pass vouches for: the templates, the Python that fills in and launches them, and the NVRTC."""
    paths = (path for folder in _VOUCHED_FOR for path in sorted(_PACKAGE.glob(f"{folder}/*.py")))
    nvrtc = toolchain.version_for(tcgen05.ARCHS[target.capability])
    texts = (nvrtc, template_named(tcgen05.TEMPLATE).digest, *(path.read_text(encoding="utf-8") for path in paths))
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _name_for(target: Target) -> str:
    return f"{VERDICTS.top}/{gpu_name(target)}/{FAMILY}-{sources(target)}.json"


@process.once
def _verdict(name: str) -> bool | None:
    """The first layer's that has one, so a failure here overrides a pass that an image was built with."""
    for root in cache_roots():
        try:
            return bool(VERDICTS.decode(name, Folder(root).read(name))["passed"])
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, DamagedEntry) as error:
            warn_once(f"ignoring the self-test verdict {root / name}: {getattr(error, 'strerror', error)}")
    return None
