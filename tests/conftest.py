import gc
import os
import pkgutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from jitgemm import process

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers fill the cores already

# All that tests of the public interface replace inside the package: limits too large to reach, and places for faults.
INTERNALS = {
    "bundle bytes": "jit.cache.bundle.MAX_BYTES",
    "bundle index bytes": "jit.cache.bundle.MAX_INDEX_BYTES",
    "bundle members": "jit.cache.bundle.MAX_MEMBERS",
    "bundle reading": "jit.cache.bundle.Bundle.read",
    "cache scan": "jit.cache.pruning.own_files",
    "corrected configs": "kernels.wgmma.correction.may_win",
    "correcting": "kernels.wgmma.correction.network_for",
    "default jobs": "jit.parallel.default_jobs",
    "demo's calls": "cli.demo._WARM_CALLS",
    "fork timeout": "forks.TIMEOUT_SECONDS",
    "installed nvrtc": "jit.toolchain.installed_version",
    "lock timeout": "jit.cache.lock.TIMEOUT_SECONDS",
    "nvrtc options": "jit.nvrtc.OPTIONS",
    "planning": "dispatch.forms.resolve",
    "recent calls": "process.GENERATION",
    "recording": "dispatch.recorder.Recorder.record",
    "recording bytes": "dispatch.recorder.MAX_FILE_BYTES",
    "size lock timeout": "jit.cache.limit._LOCK_TIMEOUT_SECONDS",
    "templates": "kernels.family.TEMPLATES",
    "tensor reading": "arrays.torch.Torch.describe",
}


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the tests and their modules


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, and the user's settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("PDL", "CACHE_LIMIT", "READ_ONLY_CACHES", "ON_MISS", "RECORD", "TCGEN05", "PLUGIN", "PLUGIN_PACK"):
            patch.delenv(f"JITGEMM_{name}", raising=False)
        if sys.dont_write_bytecode:  # each child process would spend most of its time compiling Python
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache, in memory and on disk."""
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def override(monkeypatch):
    """Replaces one of INTERNALS, and returns what it was."""

    def replace(name, value):
        original = pkgutil.resolve_name(path := f"jitgemm.{INTERNALS[name]}")
        monkeypatch.setattr(path, value)
        return original

    return replace


@pytest.fixture
def calls_to(override):
    """A list that gets the arguments of each call to one of INTERNALS."""

    def watch(name):
        seen = []
        original = override(name, lambda *arguments: seen.append(arguments) or original(*arguments))
        return seen

    return watch


def forget():
    """As if the process had just started."""
    process.current = process.Process()
