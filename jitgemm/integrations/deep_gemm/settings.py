"""DeepGEMM's settings. As there, they hold for the whole process."""

from dataclasses import dataclass, field
from typing import Any

from jitgemm import process
from jitgemm.dispatch.launcher import allow_pdl
from jitgemm.gpu import driver
from jitgemm.settings import pdl
from jitgemm.spec import checks
from jitgemm.spec.config import Config

__all__ = [
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]

DEFAULT_ALIGNMENT = 128


@dataclass
class Chosen:
    # Servers' deterministic modes assume batch invariance of DeepGEMM, and ask for nothing.
    options: dict[str, Any] = field(default_factory=lambda: {"batch_invariant": True})
    alignment: int = DEFAULT_ALIGNMENT
    compile_mode: int = 0


chosen = process.once(Chosen)


def set_num_sms(num_sms: int) -> None:
    """Caps the SMs of later calls, at any value. 0 lifts the cap. No value needs kernels of its own."""
    chosen().options["sm_count"] = checks.integer("num_sms", num_sms, 0, _device_sms()) or None


def get_num_sms() -> int:
    return chosen().options.get("sm_count") or _device_sms()


def set_tc_util(tc_util: int) -> None:
    """The `max_utilization` of later calls, in percent. 0 stands for 100. Only the tcgen05 kernels heed it."""
    percent = checks.integer("tc_util", tc_util, 0, 100) % 100
    chosen().options["config"] = Config(max_utilization=percent) if percent else None


def get_tc_util() -> int:
    return (chosen().options.get("config") or Config()).max_utilization or 100


def set_pdl(enabled: bool) -> None:
    """Programmatic dependent launch, for all of jitgemm's later calls. JITGEMM_PDL=0 keeps it off."""
    allow_pdl(checks.flag("enabled", enabled))


def get_pdl() -> bool:
    return pdl()


def use_deterministic_algorithms(enabled: bool) -> None:
    """Whether later calls are `batch_invariant`, as they are to begin with."""
    chosen().options["batch_invariant"] = checks.flag("enabled", enabled)


def get_deterministic_algorithms() -> bool:
    return bool(chosen().options["batch_invariant"])


def set_compile_mode(mode: int) -> None:
    """Only remembered. Calls compile what they lack, and run, in every mode."""
    chosen().compile_mode = checks.integer("mode", mode, 0)


def get_compile_mode() -> int:
    return chosen().compile_mode


def set_ignore_compile_dims(ignored: bool) -> None:
    """Has no effect: each call's `compiled_dims` holds."""


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """Has no effect, since no result or layout here depends on a tile's size."""


def _device_sms() -> int:
    return driver.current_target().sm_count
