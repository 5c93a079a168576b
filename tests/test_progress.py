import logging
from types import SimpleNamespace

from disrouter.support import progress


def test_a_slow_first_step_does_not_inflate_the_time_left(monkeypatch, caplog):
    clock = iter([0, 600, 602, 604])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(progress, "log", logging.getLogger(__name__))
    with caplog.at_level(logging.INFO), progress.progress("training", 10) as advance:
        for _ in range(3):
            advance(1)
    # Eight steps are left, at two seconds each.
    (message,) = caplog.messages
    assert "20%" in message
    assert "0:00:16" in message
