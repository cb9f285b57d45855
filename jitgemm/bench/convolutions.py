"""A convolution's operands for a race, and the contenders: jitgemm, and cuDNN through torch."""

from typing import Any

import torch

from jitgemm.bench import timing
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import CONV2D
from jitgemm.spec.formats import DTYPES
from jitgemm.workloads.convolutions import Convolution


class ConvolutionOperands:
    """It is the images that are rotated past the L2. The filters are small, and stay there as they would in use."""

    def __init__(self, layer: Convolution, dtype: str, tf32: bool) -> None:
        kind = getattr(torch, DTYPES[dtype].long_name)
        problem = layer.problem(dtype, tf32=tf32)
        self._steps = layer.steps
        self._tf32 = tf32
        pixels = layer.x[0] * layer.x[1] * layer.x[2]
        self.inputs = [each.view(layer.x) for each in timing.rotating_weights(pixels, layer.x[3], kind)]
        self._weight = (timing.random_matrix(problem.n, problem.k, kind) / problem.k**0.5).view(layer.weight)
        self._out = self._weight.new_empty(layer.out_shape)
        moved_us = (self.inputs[0].nbytes + self._out.nbytes) / timing.BYTES_PER_US
        self.rough_us = max(moved_us, timing.arithmetic_us(problem.m, problem.n, problem.k, dtype, tf32))

    def ours(self, **options: Any) -> timing.Contender:
        options |= {"weight_layout": "krsc", "tf32": self._tf32, **self._steps}
        return lambda x: execute(CONV2D, x, self._weight, self._out, dict(options))

    def cudnn(self, x: Any) -> Any:
        """In benchmark mode, on channels_last tensors."""
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=self._tf32):
            return torch.conv2d(x.permute(0, 3, 1, 2), self._weight.permute(0, 3, 1, 2), **self._steps)

    def error_of(self, contender: timing.Contender) -> float:
        """Relative to cuDNN's result, which has been rounded as often."""
        self._out.fill_(torch.nan)
        contender(self.inputs[0])
        expected = self.cudnn(self.inputs[0]).permute(0, 2, 3, 1).float()
        return float((self._out.float() - expected).norm() / expected.norm())
