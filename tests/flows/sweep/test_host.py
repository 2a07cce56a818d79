"""The end of a sweep's worker processes."""

from contextlib import closing

from flows.sweep.host import Host
from flows.sweep.worker import Job


class PrintWhenLoaded:
    def __reduce__(self):
        return print, ("printed by the worker",)


def test_idle_worker_exits_and_flushes_its_output(capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with closing(Host({})) as host:
        assert "Install 0 there" in host.run_job(Job("job", PrintWhenLoaded(), 0, None, "0")).error
    assert "printed by the worker" in capfd.readouterr().out
