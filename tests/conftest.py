import pytest
from hypothesis import HealthCheck, settings

from jitgemm.api import calls, first_use
from jitgemm.cache import folder, misses
from jitgemm.planning import gate, snapshot

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, and the user's settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("PDL", "CACHE_LIMIT", "READ_ONLY_CACHES", "ON_MISS", "RECORD", "TCGEN05"):
            patch.delenv(f"JITGEMM_{name}", raising=False)
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache, in memory and on disk."""
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


def forget():
    calls.forget()
    snapshot.forget()
    gate.forget()
    misses.chosen = None
    first_use._missed_sizes.clear()
    folder.warn_once.cache_clear()
