"""`freeze` and JITGEMM_ON_MISS."""

import logging
import pickle
import shlex

import pytest

import jitgemm
from jitgemm.cli import main
from tests.conftest import forget
from tests.unit import fake_driver
from tests.unit.arrays import integers
from tests.unit.calls import CALLS

call = CALLS["plain"]


@pytest.mark.parametrize("name", CALLS)
def test_the_command_in_the_message_covers_the_miss(gpu, cache_dir, name):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError) as caught:
        CALLS[name](gpu)
    assert not gpu.launches
    assert not cache_dir.exists()
    program, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert (program, main(arguments)) == ("jitgemm", 0)
    CALLS[name](gpu)
    assert gpu.launches


def test_the_command_is_short_and_covers_the_weights_other_calls(gpu):
    jitgemm.freeze()
    with pytest.raises(jitgemm.Error, match=r"24x64x256, and jitgemm.freeze\(\) forbids") as caught:
        call(gpu)
    assert pickle.loads(pickle.dumps(caught.value)).command == "jitgemm warm --target sm_90a:132 --shape allx64x256"


@pytest.mark.parametrize("by_variable", [False, True])
def test_warn_compiles_and_says_so_once(gpu, caplog, monkeypatch, by_variable):
    monkeypatch.setenv("JITGEMM_ON_MISS", " Warn ") if by_variable else jitgemm.freeze("warn")
    call(gpu), call(gpu), forget(), jitgemm.freeze("warn"), call(gpu)
    (record,) = caplog.records
    assert (record.levelname, record.command in record.message, len(gpu.launches)) == ("WARNING", True, 3)


def test_freeze_overrides_the_variable_and_can_be_ended(gpu, monkeypatch, caplog):
    monkeypatch.setenv("JITGEMM_ON_MISS", "error")
    with pytest.raises(jitgemm.MissError, match="JITGEMM_ON_MISS=error forbids"):
        call(gpu)
    jitgemm.freeze("compile")
    call(gpu)
    assert (len(gpu.launches), caplog.records) == (1, [])


def test_a_mistyped_policy_is_refused_even_on_a_hit(gpu, monkeypatch):
    call(gpu), forget()
    monkeypatch.setenv("JITGEMM_ON_MISS", "eror")
    with pytest.raises(jitgemm.ArgumentError, match="JITGEMM_ON_MISS must be one of 'compile', 'warn', 'error'"):
        call(gpu)
    with pytest.raises(jitgemm.ArgumentError, match="on_miss must be one of"):
        jitgemm.freeze(True)


def test_an_empty_call_is_no_miss(gpu):
    jitgemm.freeze()
    assert jitgemm.linear(gpu.array(integers(0, 64)), gpu.array(integers(64, 64))).shape == (0, 64)


@pytest.mark.parametrize("fault", ["damaged", "refused"])
def test_an_entry_that_cannot_be_used_is_a_miss(gpu, cache_dir, monkeypatch, fault):
    call(gpu), forget(), jitgemm.freeze()
    if fault == "damaged":
        next(cache_dir.rglob("*.kernel")).write_bytes(b"")
    else:
        monkeypatch.setattr(gpu, "cuLibraryLoadData", lambda *arguments: (fake_driver.INVALID, None))
    before = jitgemm.stats()
    with pytest.raises(jitgemm.MissError):
        call(gpu)
    assert (jitgemm.stats().compiles, jitgemm.stats().repairs) == (before.compiles, before.repairs + 1)


def test_counters_and_a_log_handler_see_each_miss_compile_and_hit(gpu, caplog):
    with caplog.at_level(logging.DEBUG, "jitgemm"):
        call(gpu)
        cold = jitgemm.stats()
        forget(), call(gpu)
    assert (cold.compiles, cold.disk_hits, jitgemm.stats().compiles, jitgemm.stats().disk_hits) == (1, 0, 0, 1)
    assert cold.compile_seconds > 0
    assert [message.split()[0] for message in caplog.messages] == ["compiling", "compiled", "read"]
    assert caplog.records[0].command.startswith("jitgemm warm")


def test_doctor_works_in_a_frozen_servers_environment(gpu, monkeypatch):
    monkeypatch.setenv("JITGEMM_ON_MISS", "error")
    assert main(["doctor"]) == 0
