"""Read-only caches under the writable one."""

import os
from pathlib import Path

import pytest

import jitgemm
from jitgemm.cli import main
from jitgemm.jit import toolchain
from jitgemm.jit.cache import layers
from jitgemm.jit.cache.entry import Entry
from jitgemm.jit.cache.fetch import fetch, find, rebuild
from jitgemm.jit.cache.folder import Folder
from tests.unit.caches import KERNEL, OTHER, cache_command, fill, snapshot
from tests.unit.test_cli import report


@pytest.fixture
def below(folder, tmp_path, monkeypatch):
    folders = [Folder(tmp_path / name) for name in ("first", "second")]
    for each in folders:
        each.root.mkdir()
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", os.pathsep.join(str(each.root) for each in folders))
    monkeypatch.setattr(toolchain, "installed_version", lambda: "13.0")
    return folders


def put(folder, cubin, nvrtc="13.0"):
    folder.publish(Entry(KERNEL.key, nvrtc, {}, cubin))
    return folder.path_of(KERNEL.key, nvrtc)


def test_a_hit_in_a_layer_writes_nowhere_and_a_miss_writes_on_top(folder, below):
    path = put(below[1], b"second")
    os.utime(path, (1, 1))
    before = snapshot(below[1].root)
    assert (fetch(KERNEL, 13).entry.cubin, find(KERNEL, 13).cubin) == (b"second", b"second")
    assert (folder.root.exists(), path.stat().st_atime) == (False, 1)
    assert fetch(OTHER, 13).compiled
    assert (len(folder.paths()), snapshot(below[0].root), snapshot(below[1].root)) == (1, {}, before)


def test_layers_are_searched_in_order_but_the_installed_compiler_comes_first(folder, below):
    steps = [
        (below[1], b"any will do", "12.8"),
        (folder, b"an earlier layer", "12.9"),
        (below[1], b"the installed compiler", "13.0"),
        (below[0], b"the same, earlier", "13.0"),
        (folder, b"the same, on top", "13.0"),
    ]
    for layer, cubin, nvrtc in steps:
        put(layer, cubin, nvrtc)
        assert fetch(KERNEL, 13).entry.cubin == cubin


def test_a_bad_entry_in_a_layer_is_passed_over_and_left_alone(below):
    damaged = put(below[0], b"first")
    damaged.write_bytes(b"damaged")
    put(below[1], b"refused by the driver")
    repairs = jitgemm.stats().repairs
    assert fetch(KERNEL, 13).entry.cubin == b"refused by the driver"
    assert rebuild(KERNEL).entry.cubin == fetch(KERNEL, 13).entry.cubin
    assert (jitgemm.stats().repairs, damaged.read_bytes()) == (repairs + 1, b"damaged")


def test_layers_serve_a_user_with_no_home(below, monkeypatch):
    put(below[0], b"first")
    monkeypatch.delenv("JITGEMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert fetch(KERNEL, 13).entry.cubin == b"first"


def test_a_missing_layer_is_named_once(below, caplog):
    below[0].root.rmdir()
    assert fetch(KERNEL, 13).compiled
    assert fetch(OTHER, 13).compiled
    assert caplog.messages == [f"JITGEMM_READ_ONLY_CACHES names {below[0].root}, which is not a folder"]


def test_the_list_of_layers_may_be_untidy(cache_dir, monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", f":/a b: ~/c ::/a b/:{cache_dir}:")
    assert layers.roots() == [cache_dir, Path("/a b"), Path("/h/c")]


def test_commands_read_every_layer_and_delete_from_the_top_alone(folder, below, tmp_path, capsys):
    fill(folder, 1)
    fill(below[0], 3)[2].write_bytes(b"damaged")
    before = snapshot(below[0].root)
    assert [entry["read_only"] for entry in cache_command(capsys, "ls")] == [False, True, True, True]
    assert cache_command(capsys, "verify", "--delete", status=1)["deleted"] == 0
    assert cache_command(capsys, "export", tmp_path / "bundle.zip")["kernels"] == 2
    assert cache_command(capsys, "clear")["removed"] == 1
    assert snapshot(below[0].root) == before
    assert main(["cache", "ls"]) == 0
    assert f"{below[0].root} (read-only): 3 kernels" in capsys.readouterr().out


def test_doctor_reports_the_layers_and_the_limit(gpu, folder, below, capsys, monkeypatch):
    def findings(status):
        found = report(capsys, "doctor", "--json", status=status)
        return {finding["check"]: f"{finding['status']}: {finding['detail']}" for finding in found}

    fill(below[0], 2)
    below[1].root.rmdir()
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "5gb")
    found = findings(0)
    assert found["read-only cache 1"] == f"ok: {below[0].root} holds 2 kernels"
    assert found["read-only cache 2"].startswith(f"warning: {below[1].root} is not a folder")
    assert found["cache limit"].startswith("ok: 5 GB, of which")
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "plenty")
    assert findings(1)["cache limit"].startswith("failed: JITGEMM_CACHE_LIMIT must be a size")
