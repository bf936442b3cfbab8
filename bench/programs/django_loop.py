"""Django answers requests in a loop, through its WSGI handler, with a template and a database."""

import io
import sys
from typing import Any

import django
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.http import HttpResponse
from django.template import Context, Engine
from django.urls import path

settings.configure(
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for a benchmark",
)
django.setup()
PAGE = Engine().from_string("{% for id, name in rows %}<li>{{ id }}: {{ name|title }}{% endfor %}")


def items(request: Any, first: int) -> Any:
    with connection.cursor() as cursor:
        cursor.execute("SELECT id, name FROM item WHERE id >= %s LIMIT 20", [first])
        return HttpResponse(PAGE.render(Context({"rows": cursor.fetchall()})))


urlpatterns = [path("items/<int:first>", items)]
with connection.cursor() as cursor:
    cursor.execute("CREATE TABLE item (id INTEGER PRIMARY KEY, name TEXT)")
    cursor.executemany("INSERT INTO item VALUES (%s, %s)", [(n, f"item {n}") for n in range(500)])

application = WSGIHandler()
for number in range(int(sys.argv[1])):
    request = {
        "REQUEST_METHOD": "GET",
        "PATH_INFO": f"/items/{number % 400}",
        "SERVER_NAME": "shop",
        "SERVER_PORT": "80",
        "wsgi.input": io.BytesIO(),
        "wsgi.url_scheme": "http",
    }
    response = application(request, lambda status, headers: None)
    assert response.status_code == 200
    response.close()
