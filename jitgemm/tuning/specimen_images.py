"""A convolution's input for a race."""

import numpy as np

from jitgemm.spec.operands import Images, Matrix
from jitgemm.spec.problem import Problem
from jitgemm.spec.window import Window
from jitgemm.testing import method
from jitgemm.tuning.random_memory import Indices, RandomMatrix, Values, laid_out, span_bytes


class RandomImages(RandomMatrix):
    """Stored as a row for each pixel, and read as a row for each window. There are enough copies to outlast the L2."""

    def __init__(self, problem: Problem, window: Window, device: int) -> None:
        assert problem.image
        height, width = problem.image
        pixels = laid_out(problem.dtype, 1, problem.images * height * width, window.channels)
        super().__init__(pixels, device, seed=0, copies=method.copies_of(span_bytes(pixels)))
        strides = (height * width * window.channels, width * window.channels, window.channels)
        self.images, self._results = Images(window, (problem.images, height, width), strides), problem.results
        self.windows = Matrix(problem.dtype, 1, problem.m, problem.k, 0, 0, 1)

    def values(self, batch: int, rows: Indices, columns: Indices) -> Values:
        window, (count, height, width), _ = self.images
        image, *result = np.unravel_index(rows[:, None], (count, *self._results))
        *tap, channel = np.unravel_index(columns, (*window.size, window.channels))
        y, x = (result[i] * window.stride[i] - window.padding[i] + tap[i] * window.dilation[i] for i in (0, 1))
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return np.where(inside, self.values_at(((image * height + y) * width + x) * window.channels + channel), 0)
