"""DeepGEMM's settings. As there, they hold for the whole process."""

from jitgemm.api.calls import prepared_calls
from jitgemm.runtime import driver, launcher
from jitgemm.spec import checks
from jitgemm.spec.config import Config

DEFAULT_ALIGNMENT = 128

sm_count: int | None = None
config: Config | None = None
alignment = DEFAULT_ALIGNMENT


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


def _device_sms() -> int:
    return driver.device(driver.current_device()).target.sm_count
