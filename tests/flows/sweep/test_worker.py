"""A worker does not outlive its sweep."""

from unittest.mock import Mock

from flows.sweep import worker


def test_worker_exits_only_after_its_parent(monkeypatch):
    process = Mock(**{"getppid.side_effect": [42, 42, 1]})
    monkeypatch.setattr(worker, "os", process)
    monkeypatch.setattr(worker, "_PARENT_POLL_S", 0)
    worker.exit_with_parent(42)
    assert [name for name, *_ in process.method_calls] == ["getppid"] * 3 + ["_exit"]
