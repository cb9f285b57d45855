"""Configs and numbers in a few words."""

from jitgemm.kernels.family import times
from jitgemm.spec.config import Config


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def brief(config: Config) -> str:
    """Leaves out what is unset or switched off."""
    parts = (
        " ".join(filter(None, (config.kernel, times(config.tile or ())))),
        config.warp_tile and f"warp tile {times(config.warp_tile)}",
        config.instruction and f"instruction {times(config.instruction)}",
        config.stages and counted(config.stages, "stage"),
        config.cluster and config.cluster != (1, 1) and f"cluster {times(config.cluster)}",
        config.split_k and config.split_k > 1 and f"split-K {config.split_k}",
        config.stream_k and "stream-K",
        config.swap_ab and "swapped",
        config.kernel == "tcgen05"
        and config.max_utilization
        and f"tensor cores at most {config.max_utilization}% busy",
    )
    return ", ".join(str(part) for part in parts if part)
