import json

import pytest

from jitgemm.cache import fetch
from jitgemm.compiler.nvrtc import Compiled
from jitgemm.compiler.ptxas_log import Report
from jitgemm.runtime import driver
from tests.unit.fake_driver import FakeDriver


@pytest.fixture
def fake_compiler(cache_dir, monkeypatch):
    """Compiles at once, to a "cubin" that tells the fake driver what the kernel would compute."""

    def describe(kernel):
        return json.dumps(kernel.traits._asdict() | kernel.sizes._asdict() | {"maps": len(kernel.tensor_maps)})

    monkeypatch.setattr(fetch, "render", describe)
    monkeypatch.setattr(fetch, "compile_source", lambda source, *_: Compiled(source.encode(), "13.0", Report(1, 0, ())))


@pytest.fixture
def gpu(fake_compiler, monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "bindings", lambda: fake)
    forget_driver()
    yield fake
    forget_driver()


def forget_driver():
    for function in (driver.api, driver.device, driver.cuda_version, driver._primary_context):
        function.cache_clear()
