"""DeepGEMM's names and argument forms, as servers call them on Hopper. docs/deep_gemm.md lists what is covered."""

from typing import NoReturn

from jitgemm.integrations.deep_gemm import gemms, settings, uncovered, utils
from jitgemm.integrations.deep_gemm.gemms import *  # noqa: F403
from jitgemm.integrations.deep_gemm.settings import *  # noqa: F403
from jitgemm.integrations.deep_gemm.utils import *  # noqa: F403

__all__ = ["utils"]
__all__ += gemms.__all__
__all__ += settings.__all__
__all__ += utils.__all__


def __getattr__(name: str) -> NoReturn:
    """Servers ask whether a function exists before they rely on it, so one that is not covered must be absent."""
    if name in uncovered.REASONS:
        raise uncovered.not_covered(uncovered.REASONS[name], f"{name} was asked for", uncovered.AbsentFunction)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
