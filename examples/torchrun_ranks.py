"""Several ranks start at once on one empty cache. Between them they compile each kernel once.

Ranks share GPUs if there are too few. Needs torch. Run it as `torchrun --nproc-per-node 8 examples/torchrun_ranks.py`.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import jitgemm
from jitgemm.integrations.torch import convert

HIDDEN, MAX_TOKENS = 512, 128


@torch.no_grad()
def start_and_serve():
    """The seconds until this rank was ready, and its largest error at any number of tokens."""
    layers = (torch.nn.Linear(HIDDEN, HIDDEN), torch.nn.GELU(), torch.nn.Linear(HIDDEN, HIDDEN))
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    x = torch.randn(MAX_TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    expected = model(x)

    dist.barrier()  # only so that the ranks really race
    start = time.perf_counter()
    convert(model, max_tokens=MAX_TOKENS)
    seconds = time.perf_counter() - start
    jitgemm.freeze()

    errors = [(model(x[:m]) - expected[:m]).abs().max() for m in range(1, MAX_TOKENS + 1)]
    return seconds, (torch.stack(errors).max() / expected.abs().max()).item()


def report(ranks, cache):
    print(f"{'Rank':>4}{'Compiled':>10}{'Read':>6}{'Ready after':>13}{'Largest error':>15}")
    for rank, (stats, seconds, error) in enumerate(ranks):
        print(f"{rank:>4}{stats.compiles:>10}{stats.disk_hits:>6}{seconds:>11.1f} s{error:>15.2%}")
    compiles, kernels = sum(stats.compiles for stats, _, _ in ranks), len(list(cache.rglob("*.kernel")))
    print(f"{compiles} compiles for the {kernels} kernels in the cache")
    if compiles != kernels:
        raise SystemExit("a kernel was compiled more than once")
    if not all(error < 0.02 for _, _, error in ranks):
        raise SystemExit("a result is wrong")


def main():
    dist.init_process_group("gloo")  # NCCL would want a GPU for each rank
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    is_first = dist.get_rank() == 0

    # A server just gives every rank the same JITGEMM_CACHE_DIR. Here it must also be empty.
    folder = [tempfile.mkdtemp() if is_first else None]
    dist.broadcast_object_list(folder)
    os.environ["JITGEMM_CACHE_DIR"] = folder[0]
    try:
        seconds, error = start_and_serve()
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (jitgemm.stats(), seconds, error))
        if is_first:
            report(ranks, Path(folder[0]))
    finally:
        dist.destroy_process_group()
        if is_first:
            shutil.rmtree(folder[0])


if __name__ == "__main__":
    main()
