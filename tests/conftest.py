import pytest
from hypothesis import HealthCheck, settings

from jitgemm import process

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
    """As if the process had just started."""
    process.current = process.Process()
