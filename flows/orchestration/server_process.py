"""Prefect's server, on the socket whose number is the first argument.

A second argument is the output directory of a served site. Without one, the server is temporary.
It ends with its standard input, so it cannot outlive the process that started it, however that dies.
"""

import gc
import os
import socket
import sys
import threading
from pathlib import Path

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from flows.orchestration.credentials import SERVER_AUTH_VARIABLE


def main() -> None:
    """Serve until SIGTERM or the end of standard input."""
    gc.set_threshold(100_000)  # start-up creates a million long-lived objects
    config = uvicorn.Config(_create_app(), log_level="warning", lifespan="on", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)

    def stop_on_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True

    threading.Thread(target=stop_on_end_of_input, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])


def _create_app() -> ASGIApp:
    from prefect.server.api.server import create_app

    output_directory = Path(sys.argv[2]) if sys.argv[2:] else None
    app: ASGIApp = create_app(ephemeral=output_directory is None, final=True)
    if output_directory:
        from flows.orchestration.pages import add_pages

        app = add_pages(app, output_directory, os.environ[SERVER_AUTH_VARIABLE])

    async def route_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Prefect would fetch its catalogue of integrations from GitHub. Joulery's flows need none."""
        is_catalogue = scope.get("path", "").startswith("/api/collections/views/")
        await (JSONResponse({}) if is_catalogue else app)(scope, receive, send)

    configured_origins = os.environ.get("PREFECT_SERVER_CORS_ALLOWED_ORIGINS", "").split(",")
    # A web page can point its own host name at this machine.
    return TrustedHostMiddleware(_restrict_origins(route_request, configured_origins), ["127.0.0.1", "localhost"])


def _restrict_origins(app: ASGIApp, configured_origins: list[str]) -> ASGIApp:
    """Reject requests from other sites' pages. CORS only hides the response, and does not apply to websockets."""

    async def check_origin(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        # Through a tunnel, the UI's origin has the tunnel's local port, and so does Host.
        allowed_origins = {f"http://{headers.get('host')}", *configured_origins}
        if allowed_origins.issuperset(headers.getlist("origin")):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)  # before the handshake, this is status 403
        else:
            await PlainTextResponse("Invalid Origin header", 403)(scope, receive, send)

    return check_origin


if __name__ == "__main__":
    main()
