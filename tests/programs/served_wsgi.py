"""A service whose requests and outbound calls are known. Every value in it is a secret."""

import os
import time

import flask
import psycopg
import redis
import requests

application = flask.Flask(__name__)


@application.get("/healthy")
def healthy():
    return "ok"


@application.route("/orders/<int:number>", methods=["GET", "POST"])
def order(number):
    flask.request.get_data()
    return "planted" * 3000, 200 if number % 2 else 404


@application.get("/stream")
def stream():
    def parts():
        yield "planted"
        time.sleep(0.2)
        yield "planted"

    return parts()


@application.get("/basket/<int:number>")
def basket(number):
    with psycopg.connect(dbname="postgres", password="planted", autocommit=True) as database:
        # From the sixth time on, psycopg runs it as a prepared statement.
        for item in range(10):
            database.execute("SELECT price FROM items WHERE id = %s", [item])  # in a loop
        database.execute("SELECT pg_sleep(0.05), 'planted'")
    with redis.Redis.from_url(os.environ["BROKER"]) as cache:
        cache.hget("planted", "planted")
    requests.get(os.environ["UPSTREAM"] + f"/rates/{number}?key=planted", auth=("planted", "x"))
    return "ok"
