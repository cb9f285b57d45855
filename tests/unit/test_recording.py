"""JITGEMM_RECORD, and reading what it wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jitgemm
from tests.conftest import forget
from tests.unit.arrays import integers
from tests.unit.calls import CALLS
from tests.unit.commands import calls_in

RELEASED = Path(__file__).parent / "released" / "recording" / "v1.jsonl"
LINE = '{"jitgemm_recording": 1, "shape": "8x64x64"}\n'


@pytest.fixture
def path(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls"))
    return tmp_path / "calls"


def shapes_in(path):
    return [call.split()[1] for call in calls_in(path)]


def record(m, n, k, batch=1, **options):
    """By a call that is stopped at its miss, and so needs no memory."""
    a, b, out = (
        jitgemm.Array(place << 40, (batch, *shape), "bf16", device=0, strides=strides)
        for place, shape, strides in ((1, (m, k), None), (2, (k, n), (k * n, 1, k)), (3, (m, n), None))
    )
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError):
        jitgemm.gemm(a, b, out=out, **options)


def test_a_recorded_run_can_be_warmed_and_run_again_frozen(gpu, cache_dir, path):
    for call in CALLS.values():
        call(gpu)
    recorded = path.read_text()
    shutil.rmtree(cache_dir), forget()

    assert jitgemm.warm(path, target="h100").failed == 0
    jitgemm.freeze()
    for call in CALLS.values():
        call(gpu)
    assert path.read_text() == recorded
    assert len(recorded.splitlines()) == len(CALLS)


def test_one_call_stands_for_every_m_cap_and_batch(gpu, path, monkeypatch):
    jitgemm.linear(integers(5, 512), integers(64, 512), sm_count=100)
    assert json.loads(path.read_text()) == {
        "jitgemm_recording": 1,
        "shape": "5x64x512",
        "dtype": "fp16",
        "sm_count": 100,
    }
    jitgemm.warm(path)
    jitgemm.freeze()
    jitgemm.linear(integers(3000, 512), integers(64, 512), sm_count=1)
    jitgemm.gemm(gpu.array(integers(9, 70, 512)), gpu.array(integers(9, 64, 512).transpose(0, 2, 1)))
    assert len(gpu.launches) == 3


def test_a_forbidden_miss_is_recorded_too(gpu, path):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError):
        CALLS["plain"](gpu)
    assert shapes_in(path) == ["24x64x256"]


def test_the_file_is_bounded_however_many_sizes_and_restarts_there_are(path):
    for first in (1, 2, 3):
        forget()
        for size in (*range(first, 64, 3), *range(64 + first, 4096, 59)):
            record(size, 64, 64, batch=size, sm_count=size)
            record(64, 64, 8 * size, dynamic="k")
    assert len(path.read_text().splitlines()) == 12 + 1


def test_a_warm_call_does_not_reach_the_recorder(gpu, path, override):
    x, weight = gpu.array(integers(8, 64)), gpu.array(integers(64, 64))
    jitgemm.linear(x, weight)
    override("recording", lambda *arguments: pytest.fail("recorded again"))
    jitgemm.linear(x, weight)
    assert shapes_in(path) == ["8x64x64"]


def test_a_stopped_lock_holder_does_not_stop_a_call(path):
    code = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1] + '.lock')).acquire(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        record(8, 64, 64)
        holder.communicate(b"\n")
    assert path.read_text() == LINE


@pytest.mark.parametrize("before", ["", LINE])
@pytest.mark.parametrize("torn", [LINE[:1], LINE[:9], LINE[:-3], "\0" * 40])
def test_a_torn_line_spoils_neither_the_earlier_nor_the_later(path, caplog, before, torn):
    path.write_text(before + torn)
    record(8, 128, 64)
    assert shapes_in(path) == ["8x64x64"] * bool(before) + ["8x128x64"]
    assert caplog.messages == [f"{path}: line {1 + bool(before)}: it was cut short, and is skipped"]


def test_recordings_can_be_joined_even_after_a_torn_line(path):
    path.write_text(LINE + LINE[:30] + LINE.replace("8x", "9x") + LINE[:-2])
    assert shapes_in(path) == ["8x64x64", "9x64x64"]


@pytest.mark.parametrize("trouble", ["folder", "pipe", "manifest", "file in the way", "too large"])
def test_trouble_with_the_file_is_one_warning_and_loses_nothing(gpu, path, caplog, monkeypatch, override, trouble):
    kept = {"manifest": "version = 1\n", "file in the way": "text", "too large": LINE}.get(trouble)
    path.write_text(kept) if kept else path.mkdir() if trouble == "folder" else os.mkfifo(path)
    if trouble == "file in the way":
        monkeypatch.setenv("JITGEMM_RECORD", str(path / "calls"))
    override("recording bytes", len(LINE) + 5)
    CALLS["plain"](gpu), CALLS["one row"](gpu)
    assert (len(gpu.launches), len(caplog.records)) == (2, 1)
    assert "cannot record to" in caplog.text
    assert not kept or path.read_text() == kept


def test_a_relative_path_stays_put_and_its_folder_is_made(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JITGEMM_RECORD", "logs/calls.jsonl")
    record(8, 64, 64)
    monkeypatch.chdir("logs")
    record(8, 128, 64)
    assert shapes_in("calls.jsonl") == ["8x64x64", "8x128x64"]


def test_settings_that_a_recording_would_ignore_are_refused():
    with pytest.raises(jitgemm.ArgumentError, match="batch_invariant cannot apply"):
        jitgemm.warm(RELEASED, target="h100", batch_invariant=True)


def test_a_released_recording_opens(fake_compiler):
    assert calls_in(RELEASED) == [
        "--shape 5x64x256 --dtype fp16 --bias-dtype fp16 --activation relu",
        "--shape 24x64x128 --layout-a col --align-b 4 --batch 3 --sm-count 112 --constant-b",
        "--shape 64x64x40 --dtype fp32 --tf32 --dynamic k --kernel mma --tile 64x64x32",
    ]
    assert jitgemm.warm(RELEASED, target="h100").compiled >= 3
