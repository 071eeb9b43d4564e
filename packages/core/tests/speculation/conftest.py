import pytest

from octavo.engine.speculation import costs, pacer


@pytest.fixture
def eager(monkeypatch):
    """Guesses seem free, so every step has as many as it can, whatever this machine's timing."""
    monkeypatch.setattr(costs.Costs, "prices", lambda *_: costs.Prices(1, 0, 0, 0, 0, 0))
    monkeypatch.setattr(pacer, "_LOOKING_SHARE", 1e9)
