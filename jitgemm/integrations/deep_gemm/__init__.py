"""DeepGEMM's names and argument forms, as servers call them on Hopper. docs/deep_gemm.md lists what is covered."""

from typing import Any

from jitgemm.integrations.deep_gemm import gemms, uncovered, utils
from jitgemm.integrations.deep_gemm.gemms import *  # noqa: F403
from jitgemm.integrations.deep_gemm.settings import get_num_sms, get_pdl, get_tc_util, set_num_sms, set_pdl, set_tc_util
from jitgemm.integrations.deep_gemm.utils import *  # noqa: F403

__all__ = ["get_num_sms", "get_pdl", "get_tc_util", "set_num_sms", "set_pdl", "set_tc_util", "utils"]
__all__ += gemms.__all__
__all__ += utils.__all__


def __getattr__(name: str) -> Any:
    """Servers look every function up as they start, so one that is not covered raises only when it is called."""
    if name in uncovered.REASONS:
        return uncovered.refusal(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
