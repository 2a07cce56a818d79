"""The history of a served site and its pages, on synthetic run directories and without a server."""

import asyncio
import errno
import os

import httpx
import pytest
from starlette.responses import PlainTextResponse

from flows.errors import InputError
from flows.orchestration.pages import add_pages
from flows.outputs import history
from flows.outputs.run_directory import publish_run

FILES = {
    "report.html": b"<p>report</p>",
    "summary.json": b"{}",
    "batch/small.csv": b"a\n1\n",
    "batch/prometheus-meter.csv": b"input",
    "exports/joulery.prom": b"export",
}


def add_run(output_directory, index, kind=history.SCHEDULED, passed=True, files=FILES):
    publish_run(output_directory, files, {"started": str(index)})
    os.utime(output_directory / "report.html", (1e9 + index, 1e9 + index))
    return history.keep_run(output_directory, output_directory, kind=kind, name=str(index), passed=passed)


def request_page(output_directory, path, method="GET", auth=("user", "secret")):
    async def send_request():
        transport = httpx.ASGITransport(add_pages(PlainTextResponse("prefect"), output_directory, "user:secret"))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", auth=auth) as client:
            return await client.request(method, path, follow_redirects=True)

    return asyncio.run(send_request())


def test_history_is_bounded_and_keeps_current_plan(tmp_path):
    def list_names():
        return [run.name for run in history.list_kept_runs(tmp_path)]

    files = FILES | {"large.csv": bytes(history.LARGE_TABLE_BYTES + 1)}
    runs = [add_run(tmp_path, index, passed=index < 2, files=files) for index in range(9)]
    assert history.find_current_run(tmp_path).name == "1"
    assert [run.name for run in runs if (run.directory / "large.csv").exists()] == ["1", "4", "5", "6", "7", "8"]
    assert all((run.directory / "batch/small.csv").exists() for run in runs)
    history.prune_history(tmp_path, max_run_count=6)
    assert list_names() == ["8", "7", "6", "5", "4", "1"]
    history.prune_history(tmp_path, max_bytes=int(3.5 * history.LARGE_TABLE_BYTES))
    assert list_names() == ["8", "7", "1"]
    history.prune_history(tmp_path, max_bytes=0)
    assert list_names() == ["8", "1"]


def test_published_plan_is_kept_once(tmp_path):
    assert history.keep_published_run(tmp_path) is None
    publish_run(tmp_path, FILES, {"started": "0"})
    assert history.keep_published_run(tmp_path).id == history.keep_published_run(tmp_path).id
    assert len(history.list_kept_runs(tmp_path)) == 1


def test_pages_require_password_and_are_read_only(tmp_path):
    run = add_run(tmp_path, 0)
    add_run(tmp_path, 1, history.WHAT_IF, files=FILES | {"report.html": b"what-if"})
    table_path = f"/joulery/runs/{run.id}/batch/small.csv"
    assert request_page(tmp_path, "/joulery/current").content == FILES["report.html"]
    assert request_page(tmp_path, table_path).content == FILES["batch/small.csv"]
    for path in ("/joulery", "/joulery/", "/joulery/compare", "/joulery/current", table_path):
        for auth in (None, ("user", "wrong")):
            response = request_page(tmp_path, path, auth=auth)
            assert response.status_code == 401 and response.headers["www-authenticate"].startswith("Basic")
    assert [request_page(tmp_path, table_path, method).status_code for method in ("PUT", "DELETE")] == [405, 405]
    assert request_page(tmp_path, "/joulery/compare?run=..&run=.").status_code == 404
    assert request_page(tmp_path, f"/joulery/compare?run={run.id}").status_code == 400
    assert request_page(tmp_path, "/api/health", auth=None).text == "prefect"


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "history.json",
        "exports/joulery.prom",
        "batch/prometheus-meter.csv",
        "batch/small.csv",
        "unlisted.csv",
        "..%2F..%2F..%2Finput.csv",
        "%2E%2E/%2E%2E/%2E%2E/input.csv",
        "{directory}/input.csv",
        "a%00.csv",
    ],
)
def test_other_files_are_not_served(tmp_path, name):
    (tmp_path / "input.csv").write_text("private")
    run = add_run(tmp_path, 0)
    (run.directory / "unlisted.csv").write_text("private")
    (run.directory / "batch/small.csv").unlink()
    (run.directory / "batch/small.csv").symlink_to(tmp_path / "input.csv")
    assert request_page(tmp_path, f"/joulery/runs/{run.id}/{name.format(directory=tmp_path)}").status_code == 404


def test_full_disk_keeps_history_and_leaves_no_partial_copy(tmp_path, monkeypatch):
    def copy_to_full_disk(source, target):
        target.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first = add_run(tmp_path, 0)
    monkeypatch.setattr(history.shutil, "copyfile", copy_to_full_disk)
    with pytest.raises(InputError, match="No space left"):
        add_run(tmp_path, 1)
    assert list(first.directory.parent.iterdir()) == [first.directory]
