"""The size limit, which publishing keeps."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitgemm.cli import main
from tests.unit.caches import (
    KERNEL,
    OTHER,
    cache_command,
    fetch,
    fill,
    kernels,
    stored,
)


@pytest.fixture
def scans(calls_to):
    return calls_to("cache scan")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.paths())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 2 * 10**9) for text in ("", " ", "2GB", "2G", " 2 gb\n", "2000MB", "2000000000")),
        *(("1.5GiB", 3 << 29), ("512Mi", 1 << 29), ("4.35kB", 4350), ("7B", 7), ("1TB", 10**12)),
        *((text, None) for text in ("0", "0GB", "none", "Off", "unlimited")),
    ],
)
def test_limits_as_people_write_them(folder, monkeypatch, text, size):
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", text)
    (path,) = fill(folder, 1)
    for length in (size, size + 1) if size else (2 * 10**12,):
        os.truncate(path, length)  # which takes no space
        assert cache_command("prune", "--dry-run")["removed"] == bool(size and length > size)


@pytest.mark.parametrize("text", ["plenty", "-1", "2 GBs", "1,5GB", "1.5", "GB", "nan", "1e9", "2iB", "9" * 5000])
def test_what_is_no_size_is_refused(folder, capsys, text):
    assert main(["cache", "prune", f"--limit={text}"]) == 2
    assert "--limit must be a size such as 2GB" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "text"), [(0, "0 B"), (999, "999 B"), (21_320, "21.32 KB"), (2 * 10**9, "2 GB")])
def test_sizes_are_shown_briefly(folder, capsys, size, text):
    os.truncate(fill(folder, 1)[0], size)
    assert main(["cache", "clear"]) == 0
    assert re.search(rf"\b{text}\b", capsys.readouterr().out)


def test_a_bad_limit_costs_one_warning_and_no_entry(folder, monkeypatch, caplog):
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "1 kilobyte")
    fill(folder, 3)
    fetch(KERNEL), fetch(OTHER)
    assert (len(folder.paths()), len(caplog.records)) == (5, 1)
    assert "nothing will be pruned" in caplog.text


def test_the_least_recently_used_go_first(folder, monkeypatch, caplog):
    first, second, third, fourth = kernels(4)
    paths = [stored(folder, kernel) for kernel in (first, second, third)]
    for age, path in enumerate(paths):
        os.utime(path, (1000 + age, 1000))
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", str(size_of(folder) * 6 // 5))
    fetch(first)
    paths.append(stored(folder, fourth))
    assert [path.exists() for path in paths] == [True, False, True, True]
    assert not caplog.records


def test_a_full_cache_stays_within_its_limit_and_is_seldom_measured(folder, monkeypatch, scans, caplog):
    most = 100 * stored(folder).stat().st_size
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", str(most))
    for count, kernel in enumerate(kernels(200), 2):
        assert stored(folder, kernel).exists()
        assert min(count, 90) <= len(folder.paths()) <= 100
    assert len(scans) <= 12
    assert [message.split(" to ")[0] for message in caplog.messages] == ["kernels in use were pruned"]


def test_writers_share_one_allowance(folder, monkeypatch, override):
    most = 20 * stored(folder).stat().st_size
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", str(most))
    override("size lock timeout", 60)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, kernels(64)))
    assert 0 < size_of(folder) <= most


def test_the_newest_entry_stays_however_small_the_limit(folder, monkeypatch):
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "1")
    stored(folder)
    assert [stored(folder, OTHER)] == folder.paths()


def test_entries_that_were_copied_in_are_counted_within_a_day(folder, monkeypatch):
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "10kB")
    stored(folder)
    fill(folder, 20)
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    stored(folder, OTHER)
    assert size_of(folder) <= 10_000


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"limit": 1}', b"[" * 100_000, None], ids=range(6))
def test_an_allowance_that_cannot_be_read_is_measured_again(folder, scans, caplog, content):
    stored(folder)
    wrong_types = b'{"limit": 2000000000, "measured_at": "now", "bytes_left": null}'
    (allowance,) = folder.root.glob("v1/allowance*")
    allowance.write_bytes(wrong_types if content is None else content)
    for kernel in kernels(3):
        fetch(kernel)
    assert (len(scans), caplog.text) == (2, "")
