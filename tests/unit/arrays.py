"""Small exact inputs as NumPy arrays."""

import numpy as np

from tests.unit.fake_kernel import DTYPES


def integers(*shape, dtype="fp16", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(DTYPES[dtype])


def laid_out(values, order, pad=0):
    """A copy whose dimensions lie in memory in `order`, outermost first, with lines padded with NaN to 8 elements."""
    stored = values.transpose(order)
    buffer = np.full((*stored.shape[:-1], -(-stored.shape[-1] // 8) * 8 + pad), np.nan, values.dtype)
    buffer[..., : stored.shape[-1]] = stored
    return buffer[..., : stored.shape[-1]].transpose(np.argsort(order))


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)
