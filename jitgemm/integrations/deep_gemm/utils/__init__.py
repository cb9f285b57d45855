"""DeepGEMM offers its layout functions at the top, here, and in `layout`."""

from jitgemm.integrations.deep_gemm.utils import layout
from jitgemm.integrations.deep_gemm.utils.layout import *  # noqa: F403

__all__: list[str] = []
__all__ += layout.__all__
