"""OTLP profiles as a file and pushed, and the examples of a service."""

import http.client
import re
import shlex
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import loomfile
import pytest
import support
from assembled import SLEEP, Program
from loomfile import MS
from otlp_support import profiles, samples, service, totals
from recording_support import PYTHON, SPINNER, status, until
from support import run

pytestmark = pytest.mark.usefixtures("collector", "runtime")

CPU, OFF_CPU = "cpu/nanoseconds", "off_cpu/nanoseconds"
PATH = "/v1development/profiles"
EXAMPLES = support.ROOT / "examples"


def exported(*args):
    return run("export", *args, "--format", "otlp", text=False).stdout


def push(url, pid, *flags, **options):
    """Starts the session s, with a period of a tenth of a second."""
    flags = ["--capture", "portable", "--rotate", 0.1, *flags, "--pid", pid]
    return run("start", "s", "--push", *([url] if url else []), *flags, **options)


def counts():
    return status("s")["push"]


def test_an_export_has_each_stacks_time_and_no_secret():
    program = Program()
    program.header["command"] = "python app.py --key s3cret"
    other = program.process(20, parent=1, name="worker", command="worker --key s3cret")
    program.switch(0, program.main)
    program.run(0, 30, "main:11 parse:21")
    program.wait(30, 80, "main:12 nap:31", SLEEP)
    program.run(0, 7, "main:11 parse:22", other)
    program.mark(0, 80, program.main, "s3cret")
    body = exported(program.write("trace.loom"))
    assert totals(samples(body), lambda s: (s.kind, s.resource["service.name"], *s.stack)) == {
        (CPU, "python", "main", "parse"): 30 * MS,
        (OFF_CPU, "python", "main", "nap"): 50 * MS,
        (CPU, "worker", "main", "parse"): 7 * MS,
    }
    first = samples(body)[0]
    assert first.resource == {"service.name": "python", "host.name": "orchard-7.example"}
    assert first.attributes == {
        "process.pid": 10,
        "process.executable.name": "python",
        "thread.id": 10,
        "thread.name": "MainThread",
    }
    assert b"s3cret" not in body and body == exported("trace.loom")
    times = {(p.time_unix_nano, p.duration_nano) for p in profiles(body)}
    assert times == {(program.header["clock"]["wall"], 80 * MS)}
    assert len({profile.profile_id for profile in profiles(body)}) == 3

    (part,) = profiles(exported("--from", 0.04, "--to", 0.06))
    assert part.time_unix_nano == program.header["clock"]["wall"] + 40 * MS
    assert part.duration_nano == part.samples[0].values[0] == 20 * MS
    assert {sample.kind for sample in samples(exported("--weight", "wall"))} == {"wall/nanoseconds"}


def test_an_export_has_what_was_allocated_and_what_is_left():
    program = Program()
    for time, block, stack in (1, 1, "main:11 keep:21"), (2, 2, "main:12 drop:31"):
        numbers = {45: 4096 * block, 46: 1, 47: 0, 48: 0}
        stack = program.at(stack)
        program.event(time, 21, "allocation", program.main, stack, b"", numbers, {44: block})
    program.event(3, 22, "free", program.main, numbers={45: 8192}, deltas={44: 2})
    found = samples(exported(program.write("trace.loom")))
    assert totals(found, lambda sample: (sample.kind, sample.stack[-1])) == {
        ("alloc_space/bytes", "keep"): 4096,
        ("alloc_space/bytes", "drop"): 8192,
        ("inuse_space/bytes", "keep"): 4096,
    }


def test_labels_override_the_variables_which_override_what_is_found(monkeypatch):
    loomfile.story().write("trace.loom")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=a, team=x%2Cy ,zone=1")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "cart")
    body = exported("--label", "zone=b=2", "--label", "host.name=")
    assert {tuple(sample.resource.items()) for sample in samples(body)} == {
        (("service.name", "cart"), ("team", "x,y"), ("zone", "b=2"))
    }
    assert not re.search(b"cart|orchard|team", exported("--redact"))
    assert "KEY=VALUE" in run("export", "-f", "otlp", "--label", "zone", status=2).stderr


MARKING = "import stackloom; stackloom.mark('s3cret', key='s3cret')" + SPINNER


def test_the_pushed_periods_are_the_rotated_traces(collector, capture, spawn):
    job = spawn(PYTHON, "-c", MARKING, "s3cret", env=support.python_env())
    assert job.stdout.readline() == "up\n"
    flags = ["--capture", capture, "--rotate", 0.3, "-o", "out", "--label", "service.name=shop"]
    run("start", "s", "--push", collector.url + "/base/", *flags, "--pid", job.pid)
    run("mark", "s", "s3cret")
    until(lambda: counts()["sent"] >= 3)
    said = run("stop", "s").stderr
    assert f"{len(collector.posts)} periods sent" in said
    assert {post.path for post in collector.posts} == {"/base" + PATH}
    assert {post.headers["Content-Type"] for post in collector.posts} == {"application/x-protobuf"}
    assert not any(b"s3cret" in body for body in collector.bodies())

    pushed = samples(*collector.bodies())
    assert {sample.resource["service.name"] for sample in pushed} == {"shop"}
    assert any(sample.kind == CPU and "spin" in sample.stack for sample in pushed)
    stored = samples(*(exported(file) for file in Path("out").iterdir()))
    assert totals(pushed, lambda s: (s.kind, *s.stack)) == totals(
        stored, lambda s: (s.kind, *s.stack)
    )
    cpu = support.run_json("report", "out", "--view", "cpu")["total_ns"]
    assert totals(pushed, lambda sample: sample.kind)[CPU] == cpu


SERVER = """
import http.server, time
def burn():
    end = time.thread_time() + 0.1
    while time.thread_time() < end: pass
def first(): burn(); time.sleep(0.05)
def second(): burn()
def untraced(): burn()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        globals()[self.path[1:]]()
        self.wfile.write(b"HTTP/1.1 204 No Content\\r\\n\\r\\n")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_a_requests_time_is_linked_to_its_trace(collector, spawn):
    support.need_root()
    job = spawn(PYTHON, "-c", SERVER)
    port = int(job.stdout.readline())
    run("start", "s", "--push", collector.url, "--rotate", 600, "--capture=kernel", "-p", job.pid)
    links = {"first": ("1a" * 16, "1b" * 8), "second": ("2a" * 16, "2b" * 8), "untraced": None}
    connections = {name: http.client.HTTPConnection("127.0.0.1", port) for name in links}
    for name, link in links.items():
        headers = {"traceparent": f"00-{link[0]}-{link[1]}-01"} if link else {}
        connections[name].request("GET", f"/{name}", headers=headers)
    for connection in connections.values():
        assert connection.getresponse().status == 204
    run("stop", "s")
    found = samples(*collector.bodies())
    for name, link in links.items():
        own = [sample for sample in found if name in sample.stack and sample.kind == CPU]
        assert {sample.link for sample in own} == {link}
    naps = [s for s in found if s.link and s.kind == OFF_CPU and "first" in s.stack]
    assert sum(sample.value for sample in naps) >= 45 * MS


def test_nothing_is_sent_without_push(collector, spinner, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    run("start", "s", "--rotate", 0.1, "-o", "out", "--capture", "portable", "--pid", spinner)
    until(lambda: len(list(Path("out").iterdir())) > 2)
    assert "push" not in status("s")
    run("stop", "s")
    assert not collector.posts


def test_the_standard_variables_are_followed_and_no_secret_is_shown(
    collector, spinner, monkeypatch
):
    variables = {
        "ENDPOINT": collector.url + "/all",
        "PROFILES_ENDPOINT": collector.url.replace("//", "//ada:s3cret@") + "/own?key=s3cret",
        "HEADERS": "X-All=1",
        "PROFILES_HEADERS": "X-Token=Bearer%20s3cret, X-Scope-OrgID=shop",
        "COMPRESSION": "gzip",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    said = push(None, spinner, "--memory").stderr
    post = until(lambda: collector.posts)[0]
    said += run("status").stdout + run("status", "--json").stdout + run("stop", "s").stderr
    assert post.path == "/own?key=s3cret" and samples(post.body) and "s3cret" not in said
    names = ["X-All", "X-Token", "X-Scope-OrgID", "Content-Encoding"]
    assert [post.headers[name] for name in names] == [None, "Bearer s3cret", "shop", "gzip"]
    assert post.headers["User-Agent"].startswith("stackloom/")
    assert support.run_json("info")["samples"]


@pytest.mark.parametrize(
    "variable, value",
    [
        ("HEADERS", "s3cret"),
        ("HEADERS", "a=s3cret%0D%0Ab"),
        ("TIMEOUT", "10s"),
        ("COMPRESSION", "zstd"),
        ("PROTOCOL", "grpc"),
        ("CERTIFICATE", "absent.pem"),
        ("CERTIFICATE", "/dev/null"),
        ("CLIENT_KEY", "/dev/null"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(collector, spinner, monkeypatch, variable, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", value)
    result = push(None, spinner, status=None)
    assert result.returncode and variable in result.stderr and "s3cret" not in result.stderr
    assert not support.run_json("status")


def test_a_wrong_address_is_refused_at_once(collector, spinner):
    for url in None, collector.url.removeprefix("http://"), collector.url.replace("http", "ftp"):
        assert "address" in push(url, spinner, status=2).stderr


def test_only_what_the_specification_allows_is_sent_again(collector, spinner):
    partial = service().ExportProfilesServiceResponse()
    partial.partial_success.rejected_profiles = 2
    partial.partial_success.error_message = "too old"
    collector.answers = [
        (503, {"Retry-After": 2}, b""),
        (200, {}, partial.SerializeToString()),
        (307, {"Location": collector.url + "/elsewhere"}, b""),
        (500, {}, b""),
        (400, {"Content-Type": "text/plain"}, b"no such \x1b[2Jtenant"),
    ]
    push(collector.url, spinner)
    until(lambda: counts()["sent"] >= 2)
    assert (counts()["dropped"], counts()["rejected_profiles"]) == (3, 2)
    said = run("stop", "s").stderr
    assert "3 dropped, 2 profiles rejected" in said
    assert "400 Bad Request: no such" in said and "\x1b" not in said
    first, again, *rest = collector.posts
    assert again.body == first.body and again.time - first.time >= 2
    assert len(set(collector.bodies())) == 1 + len(rest)
    assert {post.path for post in collector.posts} == {PATH}


def test_a_collector_that_is_down_stops_nothing(spinner):
    # A port that is bound and does not listen refuses connections, and nobody else can take it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        push(f"http://127.0.0.1:{closed.getsockname()[1]}", spinner, "--memory")
        until(lambda: counts()["last_error"] and counts()["queued"] >= 3)
        assert re.search(r"0 periods sent .* dropped\n.*refused", run("stop", "s").stderr)
    assert support.run_json("info")["complete"]


@pytest.mark.exhaustive
def test_a_collector_that_hangs_fills_a_bounded_queue(collector, spinner, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
    collector.may_answer.clear()
    push(collector.url, spinner, "-o", "out")
    until(lambda: counts()["dropped"], 60)
    assert counts()["queued"] == 65
    dropped = int(re.search(r"0 periods sent .*, (\d+) dropped", run("stop", "s").stderr)[1])
    assert 65 < dropped <= len(list(Path("out").iterdir()))
    assert support.run_json("info", "out")["complete"]


def certificate(name, *flags):
    command = [support.tool("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    subprocess.run([*command, *files, *flags], check=True, capture_output=True)


def test_both_ends_of_tls_are_checked(collector, spinner, monkeypatch):
    certificate("ca")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    certificate("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    certificate("client", *signed)
    certificate("stranger")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="ca.pem")
    context.load_cert_chain("server.pem", "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    collector.use_tls(context)

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "client.pem")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_KEY", "stranger.key")
    assert "CLIENT_KEY is wrong" in push(collector.url, spinner, status=1).stderr
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CLIENT_KEY", "client.key")
    push(collector.url, spinner)
    assert "UnknownIssuer" in until(lambda: counts()["last_error"])
    run("stop", "s")
    assert not collector.posts

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", "ca.pem")
    push(collector.url, spinner)
    assert samples(until(collector.bodies)[0])


def test_systemd_takes_the_unit():
    unit = (EXAMPLES / "stackloom.service").read_text()
    Path("stackloom.service").write_text(
        unit.replace("/usr/local/bin/stackloom", support.STACKLOOM)
    )
    command = [support.tool("systemd-analyze"), "verify", "./stackloom.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    # It only warns of a key or a value that it does not know.
    assert result.returncode == 0 and "stackloom.service" not in result.stderr, result.stderr


def daemonset():
    return support.package("yaml").safe_load((EXAMPLES / "daemonset.yaml").read_text())


def test_kubernetes_schema_takes_the_daemonset():
    validator = support.package("kubernetes_validate.utils")
    validator.validate(daemonset(), validator.latest_version(), strict=True)


def unit_arguments():
    unit = (EXAMPLES / "stackloom.service").read_text().replace("\\\n", "")
    return shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])[1:]


def daemonset_arguments():
    return daemonset()["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("arguments", [unit_arguments, daemonset_arguments])
def test_an_examples_command_finishes_its_work_at_sigterm(arguments, collector, spinner, spawn):
    support.need_root()
    own = {"--system": f"--pid={spinner}", "--push": f"--push={collector.url}"}
    words = [own.get(word, word).replace("/var/lib/stackloom", "out") for word in arguments()]
    job = spawn(support.STACKLOOM, *words, stderr=subprocess.PIPE)
    next(line for line in job.stderr if "runs as pid" in line)
    until(lambda: status(words[1])["duration_ns"] > 300 * MS)
    job.send_signal(signal.SIGTERM)
    assert job.wait(30) == 0 and "1 period sent" in job.stderr.read()
    assert samples(*collector.bodies()) and support.run_json("info", "out")["complete"]
