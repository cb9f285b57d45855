"""Read-only caches under the writable one."""

import os

import pytest

import jitgemm
from jitgemm.cli import main
from tests.conftest import forget
from tests.unit.arrays import integers, product
from tests.unit.caches import (
    OTHER,
    Cache,
    cache_command,
    fetch,
    fill,
    key_of,
    name_of,
    snapshot,
)
from tests.unit.commands import report


@pytest.fixture
def below(folder, tmp_path, monkeypatch, override):
    folders = [Cache(tmp_path / name) for name in ("first", "second")]
    for each in folders:
        each.root.mkdir()
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", os.pathsep.join(str(each.root) for each in folders))
    override("installed nvrtc", lambda *_: "13.0")
    return folders


def test_a_hit_in_a_layer_writes_nowhere_and_a_miss_writes_on_top(folder, below):
    path = below[1].put(key_of(), b"second")
    os.utime(path, (1, 1))
    before = snapshot(below[1].root)
    assert fetch().cubin == b"second"
    assert (folder.root.exists(), path.stat().st_atime) == (False, 1)
    assert not fetch(OTHER).cached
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
        layer.put(key_of(), cubin, nvrtc)
        assert fetch().cubin == cubin


def test_a_dry_run_finds_a_layers_entry_and_writes_nothing(folder, below):
    jitgemm.warm("8x64x64", target="h100", sm_count=128)
    folder.root.rename(below[1].root)
    assert jitgemm.warm("8x64x64", target="h100", sm_count=128, dry_run=True).cached == 1
    assert not folder.root.exists()


def test_a_bad_entry_in_a_layer_is_passed_over_and_left_alone(gpu, folder, below):
    a, b = integers(4, 8), integers(8, 8)
    jitgemm.gemm(a, b)
    (own,) = folder.paths()
    own.unlink()
    damaged, refused = below[0].write(name_of(own.stem), b"damaged"), below[1].put(own.stem, b"for another driver")
    for expected in ((2, 1), (0, 0)):
        forget()
        assert (jitgemm.gemm(a, b) == product(a, b)).all()
        assert (jitgemm.stats().repairs, jitgemm.stats().compiles) == expected
    assert (damaged.read_bytes(), refused.exists()) == (b"damaged", True)


def test_layers_serve_a_user_with_no_home(below, monkeypatch):
    below[0].put(key_of(), b"first")
    monkeypatch.delenv("JITGEMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert fetch().cubin == b"first"


def test_a_missing_layer_is_named_once(below, caplog):
    below[0].root.rmdir()
    assert not fetch().cached
    assert not fetch(OTHER).cached
    assert caplog.messages == [f"JITGEMM_READ_ONLY_CACHES names {below[0].root}, which is not a folder"]


def test_the_list_of_layers_may_be_untidy(folder, tmp_path, monkeypatch):
    paths = [fill(Cache(tmp_path / name), 1)[0] for name in ("cache", "a b", "h/c", "working")]
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("HOME", str(tmp_path / "h"))
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", f":{tmp_path}/a b: ~/c ::{tmp_path}/a b/:{folder.root}:")
    assert [entry["path"] for entry in cache_command("ls")] == list(map(str, paths[:3]))


def test_commands_read_every_layer_and_delete_from_the_top_alone(folder, below, tmp_path, capsys):
    fill(folder, 1)
    fill(below[0], 3)[2].write_bytes(b"damaged")
    before = snapshot(below[0].root)
    assert [entry["read_only"] for entry in cache_command("ls")] == [False, True, True, True]
    assert cache_command("verify", "--delete", status=1)["deleted"] == 0
    assert cache_command("export", tmp_path / "bundle.zip")["kernels"] == 2
    assert cache_command("clear")["removed"] == 1
    assert snapshot(below[0].root) == before
    assert main(["cache", "ls"]) == 0
    assert f"{below[0].root} (read-only): 3 kernels" in capsys.readouterr().out


def test_doctor_reports_the_layers_and_the_limit(gpu, folder, below, monkeypatch):
    def findings(status):
        found = report("doctor", status=status)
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
