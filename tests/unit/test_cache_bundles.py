"""`jitgemm cache export` and `import`."""

import errno
import io
import os
import re
import shutil
import struct
import tracemalloc
import warnings
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm.cli import main
from tests.configs import sampled
from tests.unit.caches import (
    RELEASED,
    cache_command,
    failing,
    fetch,
    fill,
    old_entry,
    snapshot,
    stored,
)

HEADER = ("jitgemm-bundle.json", b'{"version": 1}')
SAMPLE = RELEASED / "bundle-v1.zip"
GOOD = old_entry(100)
NAME, DATA = old_entry(101)


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "kernels.zip"


def zipped(*members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name), data, compression)  # with no date, so that runs repeat
    return buffer.getvalue()


def claiming(data, *, packed=None, unpacked=None, flags=None):
    """Rewrites what the index says of the last member."""
    data, record = bytearray(data), data.rindex(b"PK\1\2")
    for offset, layout, value in ((8, "<H", flags), (20, "<I", packed), (24, "<I", unpacked)):
        if value is not None:
            struct.pack_into(layout, data, record + offset, value)
    return bytes(data)


def test_a_bundle_carries_a_cache(folder, bundle):
    content = stored(folder).read_bytes()
    fill(folder, 2)
    assert cache_command("export", bundle) == {
        "kernels": 3,
        "tuned": 0,
        "verdicts": 0,
        "bytes": bundle.stat().st_size,
        "skipped": 0,
    }
    shutil.rmtree(folder.root)
    assert cache_command("import", bundle) == {
        "kernels": 3,
        "tuned": 0,
        "verdicts": 0,
        "added": 3,
        "present": 0,
    }
    assert (fetch().cached, stored(folder).read_bytes()) == (True, content)


def test_a_bundle_of_version_1_opens_and_is_what_the_same_entries_export_to(folder, bundle):
    assert cache_command("import", RELEASED / "bundle-v1.zip")["added"] == 1
    (path,) = folder.paths()
    assert path.read_bytes() == (RELEASED / "cache" / path.relative_to(folder.root)).read_bytes()
    cache_command("export", bundle)
    assert bundle.read_bytes() == (RELEASED / "bundle-v1.zip").read_bytes()


def test_export_ignores_times_modes_and_the_order_of_files(folder, bundle, monkeypatch):
    paths = fill(folder, 5)
    cache_command("export", bundle)
    first, listdir = bundle.read_bytes(), os.listdir
    paths[0].touch()
    paths[1].chmod(0o600)
    monkeypatch.setattr(os, "listdir", lambda path: listdir(path)[::-1])
    cache_command("export", bundle)
    assert bundle.read_bytes() == first


def test_export_leaves_out_damage_and_says_so(folder, bundle, capsys):
    damaged, _ = fill(folder, 2)
    damaged.write_bytes(b"")
    assert main(["cache", "export", str(bundle)]) == 0
    assert f"left out {damaged}: it is not a jitgemm entry" in capsys.readouterr().err
    assert cache_command("import", bundle)["kernels"] == 1


@pytest.mark.parametrize("trouble", ["full disk", "too many"])
def test_a_failed_export_leaves_the_old_bundle(folder, bundle, monkeypatch, override, trouble):
    fill(folder, 3)
    bundle.write_bytes(zipped(HEADER))
    if trouble == "full disk":
        monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    else:
        override("bundle members", 2)
    assert main(["cache", "export", str(bundle)]) == (1 if trouble == "full disk" else 2)
    assert (bundle.read_bytes(), sorted(os.listdir(bundle.parent))) == (zipped(HEADER), ["cache", bundle.name])


@pytest.mark.parametrize("action", ["export", "import"])
@pytest.mark.parametrize("name", ["pipe", ".", "missing/kernels.zip"])
def test_a_bundle_is_a_regular_file(folder, tmp_path, capsys, action, name):
    os.mkfifo(tmp_path / "pipe")
    assert main(["cache", action, str(tmp_path / name)]) == 2
    assert str(tmp_path / name) in capsys.readouterr().err


def test_import_keeps_whole_entries_and_replaces_damaged_ones(folder, bundle):
    whole, damaged = fill(folder, 2)
    cache_command("export", bundle)
    damaged.write_bytes(b"")
    assert cache_command("import", bundle) == {
        "kernels": 2,
        "tuned": 0,
        "verdicts": 0,
        "added": 1,
        "present": 1,
    }
    assert (whole.stat().st_mtime, damaged.read_bytes()) == (1000, old_entry(1)[1])


def test_a_bundle_that_was_unpacked_and_zipped_again_opens(folder, bundle):
    folders = [("v1/", b""), ("v1/nvrtc-13.0/", b"")]
    bundle.write_bytes(zipped(*folders, GOOD, HEADER, compression=zipfile.ZIP_DEFLATED))
    assert cache_command("import", bundle)["added"] == 1


def test_import_makes_room_from_older_entries_and_refuses_what_cannot_fit(folder, bundle, capsys, monkeypatch):
    old = fill(folder, 3)
    bundle.write_bytes(zipped(HEADER, GOOD, (NAME, DATA)))
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "1999")
    assert (main(["cache", "import", str(bundle)]), folder.paths()) == (2, old)
    assert "raise JITGEMM_CACHE_LIMIT" in capsys.readouterr().err
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "2000")
    cache_command("import", bundle)
    assert folder.paths() == [folder.root / GOOD[0], folder.root / NAME]


def hiding_the_second_member(data):
    """Lengthens the comment of the index's first record."""
    data = bytearray(data)
    struct.pack_into("<H", data, data.index(b"PK\1\2") + 32, 1000)
    return bytes(data)


BAD_BUNDLES = {
    "hidden member": (hiding_the_second_member(zipped(HEADER, GOOD)), "index overlap"),
    "member named as a folder": (zipped(HEADER, (f"{NAME[:-1]}/", DATA)), "no part of a cache"),
    "empty": (b"", "damaged or no bundle"),
    "cut short": (zipped(HEADER, GOOD)[:-30], "damaged or no bundle"),
    "another ZIP file": (zipped(GOOD), "has no jitgemm-bundle.json"),
    "newer": (zipped((HEADER[0], b'{"version": 2}'), ("new kind", b"")), "its format is version 2.*upgrade jitgemm"),
    "no version": (zipped((HEADER[0], b"[1]"), GOOD), "version must be a whole number"),
    "deep header": (zipped((HEADER[0], b"[" * 60_000), GOOD), "damaged or no bundle"),
    "long header": (zipped((HEADER[0], b" " * 70_000), GOOD), "the limit is 65,536"),
    "upwards": (zipped(HEADER, GOOD, (f"../{NAME}", DATA)), "no part of a cache"),
    "upwards within": (zipped(HEADER, GOOD, (NAME.replace("v1/", "v1/../../v1/"), DATA)), "no part of a cache"),
    "absolute": (zipped(HEADER, GOOD, (f"/{NAME}", DATA)), "no part of a cache"),
    "line end": (zipped(HEADER, GOOD, (f"{NAME}\n", DATA)), "no part of a cache"),
    "twice": (zipped(HEADER, GOOD, GOOD), "twice"),
    "flipped": (zipped(HEADER, GOOD, (NAME, DATA[:-1] + b"\1")), f"{NAME} is damaged .its checksum"),
    "misnamed": (zipped(HEADER, GOOD, (NAME, GOOD[1])), "holds another kernel"),
    "huge member": (claiming(zipped(HEADER, GOOD), unpacked=1 << 30), "the limit is 67,108,864"),
    "bomb": (zipped(HEADER, (NAME, bytes(1 << 20)), compression=zipfile.ZIP_DEFLATED), "times its size"),
    "overlap": (claiming(zipped(HEADER, GOOD), packed=1 << 30), "overlap"),
    "bzip2": (zipped(HEADER, GOOD, compression=zipfile.ZIP_BZIP2), "neither stored nor deflated"),
    "encrypted": (claiming(zipped(HEADER, GOOD), flags=1), "encrypted"),
}


@pytest.mark.parametrize(("data", "reason"), BAD_BUNDLES.values(), ids=BAD_BUNDLES)
def test_a_bad_bundle_is_refused_and_changes_nothing(folder, bundle, tmp_path, capsys, data, reason):
    fill(folder, 1)
    bundle.write_bytes(data)
    before = snapshot(tmp_path)
    assert main(["cache", "import", str(bundle)]) == 2
    assert re.search(f"cannot import {re.escape(str(bundle))}: .*{reason}", capsys.readouterr().err)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("members", 9, "holds 10 files"), ("bytes", 9999, "unpacks to 10 KB"), ("index bytes", 500, "index")],
)
def test_limits_are_checked_before_any_entry_is_read(folder, bundle, capsys, override, name, value, reason):
    bundle.write_bytes(zipped(HEADER, *map(old_entry, range(10))))
    override(f"bundle {name}", value)
    override("bundle reading", None)
    assert main(["cache", "import", str(bundle)]) == 2
    assert reason in capsys.readouterr().err


def test_a_bomb_that_understates_its_size_is_not_unpacked(folder, bundle):
    bomb = zipped(HEADER, (NAME, bytes(32 << 20)), compression=zipfile.ZIP_DEFLATED)
    bundle.write_bytes(claiming(bomb, unpacked=1000))
    tracemalloc.start()
    status = main(["cache", "import", str(bundle)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (status, peak < 8 << 20) == (2, True)


@pytest.mark.parametrize("link", ["v1", "v1/nvrtc-13.0", NAME])
def test_import_does_not_write_through_a_link(folder, bundle, tmp_path, link):
    outside = tmp_path / "outside"
    outside.mkdir()
    (folder.root / link).parent.mkdir(parents=True)
    (folder.root / link).symlink_to(outside / "file" if link == NAME else outside)
    bundle.write_bytes(zipped(HEADER, (NAME, DATA)))
    assert (main(["cache", "import", str(bundle)]), os.listdir(outside)) == (int(link != NAME), [])


def test_import_onto_a_full_disk_exits_1_and_leaves_no_draft(folder, bundle, capsys, monkeypatch):
    bundle.write_bytes(zipped(HEADER, GOOD))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert (main(["cache", "import", str(bundle)]), list(folder.root.rglob("*.tmp"))) == (1, [])
    assert "No space left" in capsys.readouterr().err


SMALL = zipped(HEADER, GOOD, compression=zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("examples", sampled([40, 300], quick=[40]))
def test_a_changed_bundle_gives_the_right_entry_or_a_refusal(folder, bundle, examples):
    @settings(max_examples=examples)
    @given(changes=st.dictionaries(st.integers(0, len(SMALL) - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        shutil.rmtree(folder.root, ignore_errors=True)
        bundle.write_bytes(bytes(changes.get(offset, byte) for offset, byte in enumerate(SMALL)))
        status = main(["cache", "import", str(bundle)])
        found = [(str(path.relative_to(folder.root)), path.read_bytes()) for path in folder.paths()]
        assert (status, found) in ((0, [GOOD]), (2, []))

    check()


def test_export_of_an_empty_cache_is_refused_and_leaves_the_bundle(folder, bundle, capsys):
    bundle.write_bytes(before := SAMPLE.read_bytes())
    assert main(["cache", "export", str(bundle)]) == 2
    assert "cache import" in capsys.readouterr().err
    assert bundle.read_bytes() == before


@pytest.mark.parametrize("content", [b'{"model_type": "llama"}', b"PK\x05\x06" + bytes(18)], ids=["json", "zip"])
def test_export_overwrites_nothing_but_a_bundle(folder, bundle, capsys, content):
    cache_command("import", SAMPLE)
    bundle.write_bytes(content)
    assert main(["cache", "export", str(bundle)]) == 2
    assert ("not a bundle" in capsys.readouterr().err, bundle.read_bytes()) == (True, content)
    for replaceable in (b"", SAMPLE.read_bytes()[:100]):
        bundle.write_bytes(replaceable)
        cache_command("export", bundle)
        assert bundle.read_bytes() == SAMPLE.read_bytes()
