"""One small JSON endpoint, for a WSGI and for an ASGI server."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any


def page() -> bytes:
    return json.dumps(
        [{"id": n, "name": f"item {n}", "price": n * 1.5} for n in range(50)]
    ).encode()


def wsgi(environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    body = page()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    body = page()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
