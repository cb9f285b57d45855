"""The self-test's child process on the fake driver. $SELFTEST_FAULT names a fault for launches with some M."""

import ctypes
import os
import signal
import time

from jitgemm.gpu import driver
from jitgemm.jit.build import Build
from jitgemm.selftest import check
from tests.unit import fake_driver, fake_packing

emulate = fake_driver.emulate
fake = fake_driver.FakeDriver()


def faulty(kernel, maps, fields):
    emulate(kernel, maps, fields)
    fault, _, m = os.environ.get("SELFTEST_FAULT", "").partition(":")
    if not fault or (kernel.m or fields.dynamic_m) != int(m) or kernel.adds_up:
        return
    out = fields.out or fake_driver.MAP.unpack(ctypes.string_at(maps[-1], fake_driver.MAP.size))[0]
    if fault in ("wrong", "guard"):
        ctypes.c_uint8.from_address(out - (fault == "guard")).value ^= 1
    elif fault == "hang":
        time.sleep(600)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        fake.cuStreamSynchronize = lambda stream: (fake_driver.real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)


if __name__ == "__main__":
    if os.environ.get("SELFTEST_GPU") == "b200":
        fake.be_a_b200()
    driver.bindings = lambda: fake
    Build.compile = None  # the parent has put every kernel in the cache
    fake_driver.emulate = faulty
    fake_packing.install(fake)
    check.main()
