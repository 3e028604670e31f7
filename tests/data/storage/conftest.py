import pytest

from ray_wds.data.storage import patience


@pytest.fixture
def short_pauses(monkeypatch):
    """Retry after a moment, in a process that has never heard from any store."""
    monkeypatch.setattr(patience, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(patience, "_LONGEST_PAUSE_S", 0.002)
    monkeypatch.setattr(patience, "_answered", set())
    monkeypatch.setattr(patience, "_outages", {})
