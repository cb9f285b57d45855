"""DeepGEMM offers these functions at the top, here, and in `layout` or `math`."""

from jitgemm.integrations.deep_gemm.utils import layout, math
from jitgemm.integrations.deep_gemm.utils.layout import *  # noqa: F403
from jitgemm.integrations.deep_gemm.utils.math import *  # noqa: F403

__all__: list[str] = []
__all__ += layout.__all__
__all__ += math.__all__
