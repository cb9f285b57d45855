"""DeepGEMM's settings. As there, they hold for the whole process."""

from jitgemm.api.calls import prepared_calls
from jitgemm.runtime import driver, launcher
from jitgemm.spec import checks

DEFAULT_ALIGNMENT = 128

sm_count: int | None = None
alignment = DEFAULT_ALIGNMENT


def set_num_sms(num_sms: int) -> None:
    """Caps the SMs of later calls, at any value. 0 lifts the cap. No value needs kernels of its own."""
    global sm_count
    sm_count = checks.integer("num_sms", num_sms, 0, _device_sms()) or None


def get_num_sms() -> int:
    return sm_count or _device_sms()


def set_pdl(enabled: bool) -> None:
    """Programmatic dependent launch, for all of jitgemm's later calls. JITGEMM_PDL=0 keeps it off."""
    if (allowed := checks.flag("enabled", enabled)) != launcher.pdl_allowed:
        launcher.pdl_allowed = allowed
        prepared_calls.clear()


def get_pdl() -> bool:
    return launcher.pdl_enabled()


def _device_sms() -> int:
    return driver.device(driver.current_device()).target.sm_count
