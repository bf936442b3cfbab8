"""A Flask service that asks PostgreSQL three questions for each request."""

from __future__ import annotations

import threading
from typing import Any

import flask
import psycopg

application = flask.Flask(__name__)
local = threading.local()


def basket() -> list[Any]:
    if not hasattr(local, "connection"):
        local.connection = psycopg.connect(user="shop", dbname="postgres", autocommit=True)
    with local.connection.cursor() as cursor:
        query = "SELECT id, id * 1.5::float FROM generate_series(1, %s::int) id"
        return [cursor.execute(query, [items]).fetchall() for items in (1, 5, 20)]


application.add_url_rule("/", view_func=basket)
