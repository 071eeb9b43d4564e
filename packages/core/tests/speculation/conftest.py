import pytest

from octavo.engine.speculation import costs, pacer


@pytest.fixture
def eager(monkeypatch):
    """Guesses seem free, so every draft is as long as it can be, whatever this machine's timing."""
    monkeypatch.setattr(costs.Costs, "_fit", lambda *_: None)
    monkeypatch.setattr(costs.Costs, "add_proposal", lambda *_: None)
    monkeypatch.setattr(pacer, "_LOOKING_SHARE", 1e9)
