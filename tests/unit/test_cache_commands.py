"""`jitgemm cache ls`, `verify`, `prune` and `clear`."""

import errno
import json
import os
import shutil

import pytest

import jitgemm
from jitgemm.cli import main
from tests.unit.caches import (
    RELEASED,
    Cache,
    cache_command,
    failing,
    fill,
    old_entry,
    snapshot,
)


@pytest.mark.parametrize("action", ["ls", "verify", "prune", "clear", "export", "import"])
def test_each_action_has_help(action, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["cache", action, "--help"])
    assert f"usage: jitgemm cache {action} [-h] [--json]" in capsys.readouterr().out


@pytest.mark.parametrize("action", ["ls", "verify", "prune", "clear"])
def test_a_cache_that_does_not_exist_is_empty_and_stays_so(cache_dir, capsys, action):
    assert main(["cache", action]) == 0
    assert "0 kernels" in capsys.readouterr().out
    assert main(["cache", "--json", action]) == 0
    json.loads(capsys.readouterr().out)
    assert not cache_dir.exists()


def test_ls_describes_each_entry(folder, capsys):
    jitgemm.warm("16x512x512", target="h100", sm_count=128)
    (path,), (entry,) = folder.paths(), cache_command("ls")
    assert (entry["path"], entry["key"], entry["bytes"]) == (str(path), path.stem, path.stat().st_size)
    assert (entry["nvrtc"], entry["status"], "wgmma" in entry["about"]["name"]) == ("13.0", "ok", True)
    main(["cache", "ls"])
    assert capsys.readouterr().out.splitlines()[-1].split()[:5] == [
        entry["about"]["name"],
        "512",
        "512",
        "sm_90a",
        "13.0",
    ]


def test_ls_shows_any_header_harmlessly(folder, capsys):
    folder.put("f" * 32, b"", about={"name": "\x1b[2J\ud800", "problem": 7, "arch": [1]})
    assert main(["cache", "ls"]) == 0
    assert r"\x1b[2J\ud800" in capsys.readouterr().out


def test_reading_commands_do_not_count_as_use(folder, tmp_path):
    fill(folder, 2)
    cache_command("verify")
    cache_command("export", tmp_path / "bundle.zip")
    assert [entry["last_used"] for entry in cache_command("ls")] == [1000, 1001]


def test_an_entry_of_format_1_is_listed_exported_and_pruned(cache_dir, tmp_path):
    shutil.copytree(RELEASED / "cache", cache_dir)
    assert [entry["status"] for entry in cache_command("ls")] == ["ok"]
    assert cache_command("export", tmp_path / "bundle.zip")["kernels"] == 1
    assert cache_command("prune", "--limit", "1")["removed"] == 1


def test_verify_names_damage_and_deletes_it_only_when_asked(folder):
    whole, cut, swapped = fill(folder, 3)
    cut.write_bytes(cut.read_bytes()[:-1])
    swapped.write_bytes(whole.read_bytes())
    found = cache_command("verify", status=1)
    assert (found["kernels"], found["ok"], found["deleted"], len(folder.paths())) == (3, 1, 0, 3)
    reasons = {entry["path"]: entry["reason"] for entry in found["bad"]}
    assert reasons == {str(cut): "its checksum is wrong", str(swapped): "it holds another kernel"}
    assert (cache_command("verify", "--delete")["deleted"], folder.paths()) == (2, [whole])


def test_a_strangers_entry_in_an_open_folder_is_neither_deleted_nor_exported(folder, tmp_path, capsys, monkeypatch):
    (path,) = fill(folder, 1)
    folder.root.chmod(0o777)
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert [entry["status"] for entry in cache_command("verify", "--delete", status=1)["bad"]] == ["untrusted"]
    assert main(["cache", "export", str(tmp_path / "bundle.zip")]) == 2
    assert f"left out {path}" in capsys.readouterr().err
    assert (path.exists(), (tmp_path / "bundle.zip").exists()) == (True, False)


def test_prune_keeps_the_most_recently_used(folder, monkeypatch):
    paths = fill(folder, 5)
    expected = {"removed": 2, "removed_bytes": 2000, "kept": 3, "kept_bytes": 3000, "drafts": 0, "failed": 0}
    assert (cache_command("prune", "--limit", "3kB", "--dry-run"), folder.paths()) == (expected, paths)
    assert (cache_command("prune", "--limit", "3kB"), folder.paths()) == (expected, paths[2:])
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "1.5k")
    assert (cache_command("prune")["removed"], folder.paths()) == (2, paths[4:])


def test_a_bad_limit_exits_2_and_deletes_nothing(folder, capsys, monkeypatch):
    paths = fill(folder, 1)
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "small")
    for flags, source in (([], "JITGEMM_CACHE_LIMIT"), (["--limit", ""], "--limit")):
        assert main(["cache", "prune", *flags]) == 2
        assert f"{source} must be a size" in capsys.readouterr().err
    assert folder.paths() == paths


@pytest.mark.parametrize("command", [["clear"], ["prune", "--limit", "1"]])
def test_only_jitgemms_own_files_are_deleted(folder, tmp_path, command):
    own = fill(folder, 2)
    entries = own[0].parent
    outside = fill(Cache(tmp_path / "outside"), 1)[0]
    stale = [own[0].with_suffix(".0123456789abcdef.tmp"), entries.parent / "allowance.0123456789abcdef.tmp"]
    foreign = ["notes.txt", "tuned/h100.json", "v1/x.tmp", "v1/nvrtc-13.0/mine.kernel", "v1/nvrtc-13.0/notes.tmp"]
    foreign += [f"{place}/{own[0].name}" for place in (".", "v1", "v1/backup", "v2/nvrtc-13.0", old_entry(7)[0])]
    for path in (*stale, *(folder.root / name for name in foreign)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
        os.utime(path, (1, 1))
    own[1].with_suffix(".fedcba9876543210.tmp").write_text("still being written")
    (folder.root / old_entry(8)[0]).symlink_to(outside)
    entries.with_name("nvrtc-12.8").symlink_to(outside.parent)
    before = set(snapshot(tmp_path))
    found = cache_command(*command)
    assert (found["removed"], found["drafts"], before - set(snapshot(tmp_path))) == (2, 2, {*own, *stale})


def test_the_root_may_be_a_link_but_no_folder_below_it(cache_dir, tmp_path):
    elsewhere = Cache(tmp_path / "elsewhere")
    fill(elsewhere, 1)
    cache_dir.mkdir()
    (cache_dir / "v1").symlink_to(elsewhere.root / "v1")
    assert cache_command("clear")["removed"] == 0
    shutil.rmtree(cache_dir)
    cache_dir.symlink_to(elsewhere.root)
    assert cache_command("clear")["removed"] == 1


def test_clear_takes_empty_entries_too_and_says_what_it_could_not(folder, capsys, monkeypatch):
    fill(folder, 1)[0].write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", failing(errno.EROFS))
        assert main(["cache", "clear"]) == 1
    assert "Read-only file system" in capsys.readouterr().err
    assert (cache_command("clear")["removed"], folder.paths()) == (1, [])
