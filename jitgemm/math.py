"""The functions that an epilogue may call, beside Python's arithmetic and comparisons."""

from jitgemm.spec.math import *  # noqa: F403
from jitgemm.spec.math import __all__ as __all__
