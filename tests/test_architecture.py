"""Data flows one way: each crate may use only the crates listed for it here."""

import json
import subprocess

import support

CAPTURES = {"allocations", "etw", "linux", "provider", "windows"}
ALLOWED = {
    "model": set(),
    "xml": set(),
    "wprp": {"xml"},
    "symbols": {"model"},
    "cpython": {"model"},
    "resolve": {"model", "symbols", "cpython"},
    "win32": set(),
    "provider": {"model", "cpython", "win32"},
    "store": {"model"},
    "framelog": {"model"},
    "etl": {"model", "symbols", "xml"},
    "etw": {"model", "symbols", "wprp", "etl", "win32"},
    "perfevent": {"model"},
    "perfdata": {"model", "symbols", "perfevent"},
    "protocols": set(),
    "sampler": {"model", "cpython", "resolve", "win32"},
    "linux": {"model", "protocols", "sampler", "cpython", "resolve", "perfevent"},
    "windows": {"model", "sampler", "cpython", "resolve", "win32"},
    "open": {"model", "symbols", "etl", "framelog", "perfdata", "store"},
    "session": {"model", "wprp", "win32", "open", "store", *CAPTURES},
    "analysis": {"model", "xml"},
    "export": {"model", "analysis", "store"},
    "push": {"model", "analysis", "export"},
    "query": {"model", "analysis", "open"},
    "viewer": {"model", "analysis", "query"},
    "script": {"model", "analysis", "open", "perfdata", "perfevent", "symbols"},
    "allocations": {"model", "provider", "resolve"},
    "heap": {"model", "cpython", "provider"},
    "hooks": {"model", "provider"},
    "pyprovider": {"model", "cpython", "provider"},
    "python": {
        "model",
        "analysis",
        "query",
        "export",
        "session",
        "script",
        "perfdata",
        "perfevent",
        "viewer",
    },
}
FRONTS = {"stackloom", "stackloom-fuzz", "xtask"}


def test_crates_depend_only_along_the_arrows():
    command = ["cargo", "metadata", "--no-deps", "--format-version", "1"]
    packages = json.loads(subprocess.check_output(command, cwd=support.ROOT))["packages"]
    forbidden = {
        (package["name"], used["name"])
        for package in packages
        if package["name"] not in FRONTS
        for used in package["dependencies"]
        if "path" in used
        and used["kind"] != "dev"
        and used["name"].removeprefix("stackloom-")
        not in ALLOWED[package["name"].removeprefix("stackloom-")]
    }
    assert not forbidden
