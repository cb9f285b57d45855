"""A persistent, clustered RMSNorm, written as a `jitgemm.Program`. docs/programs.md walks through it.

It needs torch, and Hopper or a later GPU. Run it as `python -m examples.rmsnorm`.
"""

import functools
from pathlib import Path

import jitgemm

THREADS, CLUSTER = 256, 2


@functools.cache
def program(columns):
    constants = {"columns": columns, "threads": THREADS, "cluster": CLUSTER}
    return jitgemm.Program(Path(__file__).with_suffix(".cu.j2"), "rmsnorm", constants=constants)


def rmsnorm(x, weight, epsilon=1e-6, sm_count=None):
    rows, columns = x.shape
    if columns % 8 or weight.shape != (columns,) or {str(x.dtype), str(weight.dtype)} != {"torch.bfloat16"}:
        raise ValueError("x and weight must be bf16, with rows of the same multiple of 8 elements")
    out = x.new_empty(rows, columns)
    arguments = (out, x.contiguous(), weight.contiguous(), rows, epsilon)
    program(columns).launch(*arguments, block=THREADS, cluster=CLUSTER, sm_count=sm_count)
    return out


if __name__ == "__main__":
    import torch

    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((8192, 7168), 7168))
    expected = torch.nn.functional.rms_norm(x.float(), (7168,), weight.float(), 1e-6).bfloat16()
    for sm_count in (None, 16):
        torch.testing.assert_close(rmsnorm(x, weight, sm_count=sm_count), expected)
    print(f"Right on the whole GPU and on 16 SMs. {jitgemm.stats()}")
