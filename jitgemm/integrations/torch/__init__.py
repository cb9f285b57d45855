"""jitgemm for PyTorch: functions that autograd and `torch.compile` can see, a drop-in `Linear`, and `convert`."""

from jitgemm.integrations.torch.conversion import convert
from jitgemm.integrations.torch.converting.coverage import coverage
from jitgemm.integrations.torch.convolution import conv2d
from jitgemm.integrations.torch.experts import moe
from jitgemm.integrations.torch.functional import gemm, grouped_gemm, linear
from jitgemm.integrations.torch.layer import Linear
from jitgemm.integrations.torch.quantizing import quantize

__all__ = ["Linear", "conv2d", "convert", "coverage", "gemm", "grouped_gemm", "linear", "moe", "quantize"]
