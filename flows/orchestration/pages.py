"""The read-only pages that the server of `joulery serve` adds to Prefect's UI: history, comparison and reports."""

import base64
import hmac
from pathlib import Path
from urllib.parse import urlencode

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flows.errors import InputError
from flows.outputs import history
from flows.outputs.run import REPORT

PREFIX = "/joulery"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # each page has the rest of its policy in a meta element
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOGIN_HINT = "Log in with the parts of Prefect's password: the user name is before its colon, the password after it."
_NOT_FOUND = (
    f"The history has no such run or file. It keeps at most {history.MAX_RUN_COUNT} runs and "
    f"{history.MAX_BYTES >> 30} GiB, and tables over {history.LARGE_TABLE_BYTES >> 20} MiB only for the current plan "
    f"and the newest {history.COMPLETE_RUN_COUNT} runs."
)


def format_report_path(run_id: str) -> str:
    """Return the URL path of a kept run's report."""
    return f"{PREFIX}/runs/{run_id}/{REPORT}"


def format_comparison_path(*run_ids: str) -> str:
    """Return the URL path of the comparison of kept runs, of which the first is the reference."""
    return f"{PREFIX}/compare?{urlencode({'run': run_ids}, doseq=True)}"


def format_label(run: history.KeptRun) -> str:
    """Return the name of `run` in a comparison."""
    return f"{run.name} ({'current plan' if run.is_current else run.kind})"


def add_pages(app: ASGIApp, output_directory: Path, auth_string: str) -> ASGIApp:
    """Return `app` with the pages of the site in `output_directory` below `PREFIX`, behind HTTP Basic `auth_string`."""
    pages_app = _require_password(_create_router(output_directory), auth_string)

    async def route_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["type"] == "http" and f"{scope['path']}/".startswith(f"{PREFIX}/")
        await (pages_app if is_page else app)(scope, receive, send)

    return route_request


def _create_router(output_directory: Path) -> Router:
    def get_history(request: Request) -> Response:
        from flows.comparison.history import render_history

        return HTMLResponse(render_history(history.list_kept_runs(output_directory)).encode(errors="replace"))

    def get_comparison(request: Request) -> Response:
        from flows.comparison.page import render_comparison

        runs = {run.id: run for run in history.list_kept_runs(output_directory)}
        run_ids = list(dict.fromkeys(request.query_params.getlist("run")))
        if not runs.keys() >= set(run_ids):
            return PlainTextResponse(_NOT_FOUND, 404)
        directories = [runs[run_id].directory for run_id in run_ids]
        labels = [format_label(runs[run_id]) for run_id in run_ids]
        try:
            page = render_comparison(directories, labels, [f"runs/{run_id}/{REPORT}" for run_id in run_ids])
        except InputError as error:
            return PlainTextResponse(str(error), 400)
        return HTMLResponse(page.encode(errors="replace"))

    def get_current_report(request: Request) -> Response:
        if current := history.find_current_run(output_directory):
            return RedirectResponse(format_report_path(current.id))
        return PlainTextResponse("No scheduled run has passed yet.", 404)

    def get_flow_run_report(request: Request) -> Response:
        for run in history.list_kept_runs(output_directory):
            if run.flow_run_id == request.path_params["flow_run_id"]:
                return RedirectResponse(format_report_path(run.id))
        return PlainTextResponse("This run has no report: it is in progress, had invalid input, or was pruned.", 404)

    def get_file(request: Request) -> Response:
        if not (path := history.find_kept_file(output_directory, **request.path_params)):
            return PlainTextResponse(_NOT_FOUND, 404)
        return FileResponse(path, media_type="text/html" if path.name == REPORT else "text/csv")

    routes = [
        Route("/", get_history),
        Route("/compare", get_comparison),
        Route("/current", get_current_report),
        Route("/flow-runs/{flow_run_id}", get_flow_run_report),
        Route("/runs/{run_id}/{name:path}", get_file),
    ]
    return Router([Mount(PREFIX, routes=routes)])


def _require_password(app: ASGIApp, auth_string: str) -> ASGIApp:
    """Prefect's UI adds its header by script, which a link cannot do. A cookie would go to every port of the host."""
    expected_header = b"Basic " + base64.b64encode(auth_string.encode())
    challenge = {"WWW-Authenticate": 'Basic realm="Joulery", charset="UTF-8"'}

    async def check_password(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        header = Headers(scope=scope).get("authorization", "").encode("latin-1")
        is_authorized = hmac.compare_digest(header, expected_header)
        await (app if is_authorized else PlainTextResponse(_LOGIN_HINT, 401, challenge))(
            scope, receive, send_with_headers
        )

    return check_password
