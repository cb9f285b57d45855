"""Configs and numbers in a few words."""

from collections.abc import Iterable

from jitgemm.spec.config import Config


def by(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def brief(config: Config) -> str:
    """Leaves out what is unset or switched off."""
    parts = (
        " ".join(filter(None, (config.kernel, by(config.tile or ())))),
        config.warp_tile and f"warp tile {by(config.warp_tile)}",
        config.instruction and f"instruction {by(config.instruction)}",
        config.stages and counted(config.stages, "stage"),
        config.cluster and config.cluster != (1, 1) and f"cluster {by(config.cluster)}",
        config.split_k and config.split_k > 1 and f"split-K {config.split_k}",
        config.stream_k and "stream-K",
        config.swap_ab and "swapped",
    )
    return ", ".join(str(part) for part in parts if part)
