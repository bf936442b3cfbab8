"""A service whose requests and outbound calls are known. Every value in it is a secret."""

import os
import time
from pathlib import Path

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


@application.get("/slow")
def slow():
    time.sleep(0.3)
    return "ok"


@application.post("/reserve/<int:number>")
def reserve(number):
    with psycopg.connect(dbname="postgres") as database:
        database.execute("SELECT price FROM items WHERE id = %s FOR UPDATE", [number])
        call_fraud_check()
    return "ok"


def call_fraud_check():
    Path("locked").touch()
    while not Path("contended").exists():
        time.sleep(0.005)
    time.sleep(0.95)  # holds the row


@application.post("/reprice/<int:number>")
def reprice(number):
    with psycopg.connect(dbname="postgres") as database:
        if Path("locked").exists():
            Path("contended").touch()
        database.execute("UPDATE items SET price = price + %s WHERE id = %s", [1, number])
    return "ok"
