from types import SimpleNamespace

from potstill.progress import progress


def test_a_slow_start_does_not_count_towards_the_time_left(monkeypatch, capsys):
    clock = iter([0, 600, 630, 660])
    monkeypatch.setattr("potstill.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress("Pass", 40) as advance:
        for count in (10, 10, 20):
            advance(count)
    assert capsys.readouterr().err.splitlines() == ["  Pass: 10 of 40", "  Pass: 20 of 40, 60 s left"]
