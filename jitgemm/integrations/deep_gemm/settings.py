"""DeepGEMM's settings. As there, they hold for the whole process."""

from jitgemm.api.calls import prepared_calls
from jitgemm.runtime import driver, launcher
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

sm_count: int | None = None
config: Config | None = None
alignment = DEFAULT_ALIGNMENT
batch_invariant = True  # servers' deterministic modes assume it of DeepGEMM, and ask for nothing
_compile_mode = 0


def set_num_sms(num_sms: int) -> None:
    """Caps the SMs of later calls, at any value. 0 lifts the cap. No value needs kernels of its own."""
    global sm_count
    sm_count = checks.integer("num_sms", num_sms, 0, _device_sms()) or None


def get_num_sms() -> int:
    return sm_count or _device_sms()


def set_tc_util(tc_util: int) -> None:
    """The `max_utilization` of later calls, in percent. 0 stands for 100. Only the tcgen05 kernels heed it."""
    global config
    percent = checks.integer("tc_util", tc_util, 0, 100) % 100
    config = Config(max_utilization=percent) if percent else None


def get_tc_util() -> int:
    return (config and config.max_utilization) or 100


def set_pdl(enabled: bool) -> None:
    """Programmatic dependent launch, for all of jitgemm's later calls. JITGEMM_PDL=0 keeps it off."""
    if (allowed := checks.flag("enabled", enabled)) != launcher.pdl_allowed:
        launcher.pdl_allowed = allowed
        prepared_calls.clear()


def get_pdl() -> bool:
    return launcher.pdl_enabled()


def use_deterministic_algorithms(enabled: bool) -> None:
    """Whether later calls are `batch_invariant`, as they are to begin with."""
    global batch_invariant
    batch_invariant = checks.flag("enabled", enabled)


def get_deterministic_algorithms() -> bool:
    return batch_invariant


def set_compile_mode(mode: int) -> None:
    """Only remembered. Calls compile what they lack, and run, in every mode."""
    global _compile_mode
    _compile_mode = checks.integer("mode", mode, 0)


def get_compile_mode() -> int:
    return _compile_mode


def set_ignore_compile_dims(ignored: bool) -> None:
    """Has no effect: each call's `compiled_dims` holds."""


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """Has no effect, since no result or layout here depends on a tile's size."""


def _device_sms() -> int:
    return driver.device(driver.current_device()).target.sm_count
