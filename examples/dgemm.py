"""BLAS's DGEMM: column-major matrices at raw addresses, with leading dimensions, on the caller's stream.

CuPy only provides the memory and the stream here. Run it as `python examples/dgemm.py`.
"""

import itertools

import cupy
import numpy as np

import jitgemm


def dgemm(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, stream):
    """Queues C = alpha * op(A) @ op(B) + beta * C. `a`, `b` and `c` are addresses on the GPU."""

    def matrix(address, rows, columns, leading, trans="N"):
        return jitgemm.Array(address, (rows, columns), "fp64", strides=(1, leading) if trans == "N" else (leading, 1))

    op_a, op_b, result = matrix(a, m, k, lda, transa), matrix(b, k, n, ldb, transb), matrix(c, m, n, ldc)
    # A BLAS meets every size, so none is compiled in.
    jitgemm.gemm(op_a, op_b, result, out=result, alpha=alpha, beta=beta, stream=stream, dynamic="mnk")


def main():
    m, n, k, alpha, beta = 1000, 777, 513, 1.5, -0.25
    random = np.random.default_rng(0)
    stream = cupy.cuda.Stream(non_blocking=True)

    def stored(matrix, padding):
        """The columns one after another, each followed by NaNs, and the leading dimension that this makes."""
        columns = np.pad(matrix.T, ((0, 0), (0, padding)), constant_values=np.nan)
        return cupy.asarray(np.ascontiguousarray(columns)), columns.shape[1]

    for transa, transb in itertools.product("NT", repeat=2):
        op_a, op_b, old_c = (random.standard_normal(shape) for shape in ((m, k), (k, n), (m, n)))
        with stream:
            a, lda = stored(op_a if transa == "N" else op_a.T, 3)
            b, ldb = stored(op_b if transb == "N" else op_b.T, 7)
            c, ldc = stored(old_c, 1)
            dgemm(transa, transb, m, n, k, alpha, a.data.ptr, lda, b.data.ptr, ldb, beta, c.data.ptr, ldc, stream)
            stream.synchronize()
            new_c = c.get().T

        error = np.abs(new_c[:m] - (alpha * op_a @ op_b + beta * old_c)).max()
        print(f"{transa}{transb} {m}x{n}x{k}, lda={lda}, ldb={ldb}, ldc={ldc}: the largest error is {error:.1e}")
        if not error < 1e-11 or not np.isnan(new_c[m:]).all():
            raise SystemExit("the result is wrong, or C's padding was written")


if __name__ == "__main__":
    main()
