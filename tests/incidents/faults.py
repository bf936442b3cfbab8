"""Ordinary mistakes, which both applications serve. A comment names the line to blame for each."""

import logging
import os
import threading
import time

import requests

log = logging.getLogger("shop")
log.addHandler(logging.StreamHandler())
log.setLevel(logging.INFO)
log.propagate = False

accounts, ledger = threading.Lock(), threading.Lock()
kept = []


def price_basket(items=3000):
    return sum(item * item % 7 for item in range(items))  # quota


def quote_shipping():
    requests.get(os.environ["UPSTREAM"] + "/tax")
    return requests.get(os.environ["UPSTREAM"] + "/shipping").status_code  # upstream


def build_catalogue():
    catalogue = [[number] for number in range(400_000)]  # gc
    return len(catalogue)


def write_audit():
    log.info("audit %s", "x" * 20_000)  # logging


def keep_report():
    kept.append(b"x" * (8 << 20))  # memory


def transfer():
    with accounts:
        time.sleep(0.2)
        with ledger:  # deadlock
            pass


def refund():
    with ledger:
        time.sleep(0.2)
        with accounts:
            pass


ROUTES = {
    "quota": lambda: price_basket(200_000),
    "upstream": quote_shipping,
    "gc": build_catalogue,
    "logging": write_audit,
    "memory": keep_report,
    "transfer": transfer,
    "refund": refund,
}
