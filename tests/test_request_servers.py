"""Requests beyond plain HTTP/1: Celery, TLS, proxies, other databases, and waits for files."""

import collections
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import support
from incident_support import (  # noqa: F401
    LOOPBACK,
    backends,
    free_port,
    is_listening,
    running,
    service_python,
)
from recording_support import until
from request_support import (
    PROGRAMS,
    TRACE_ID,
    Server,
    attached,
    decompressed,
    exchanges,
    line_of,
    on,
    postgres_pid,
    routes,
)

MS = 1_000_000


@pytest.fixture(autouse=True)
def root():
    support.need_root()


@pytest.fixture
def environment(backends):  # noqa: F811
    return {**backends, "PYTHONPATH": str(PROGRAMS)}


def names_of(exchanged, key="name"):
    return collections.Counter(exchange[key] for exchange in exchanged)


@support.sampled
def test_why_follows_a_row_lock_through_postgres_to_the_other_request(spawn, environment):
    server = Server(spawn, environment, "threaded")
    with attached(server.pid, postgres_pid(environment)):
        server.ask(["/reprice/1"] * 3, "POST")
        holder = threading.Thread(target=server.ask, args=(["/reserve/1"], "POST"))
        holder.start()
        until(Path("locked").exists)
        server.ask(["/reprice/1"], "POST")
        holder.join()
    print(support.run("why", "--request", "POST /reprice/{id}").stdout)
    causes = support.run_json("why", "--request", "POST /reprice/{id}")["causes"]
    # psycopg polls every 100 ms, and on a busy machine the earlier tries can stand apart.
    cause = next(cause for cause in causes if cause["via"])
    assert cause["request"] == "POST /reserve/{id}" and cause["reason"] == "sleep"
    assert cause["place"].startswith(
        f"call_fraud_check ({line_of('served_wsgi.py', 'holds the row')})"
    )
    update = "UPDATE items SET price = price + ? WHERE id = ?"
    peer = f"{LOOPBACK}:{environment['PGPORT']}"
    assert cause["via"][0]["outbound"] == {"peer": peer, "operation": update}
    assert [cause["via"][1][key] for key in ("process", "request", "reason")] == [
        "postgres",
        update,
        "lock",
    ]


@on("pool", ["prefork", "threads"], "prefork")
@support.sampled
def test_a_celery_task_is_a_request(spawn, environment, pool):
    celery = [service_python(), "-m", "celery", "--app=queued_tasks", "worker", f"--pool={pool}"]
    worker = spawn(*celery, "--concurrency=2", "--without-mingle", env=environment)
    client = [service_python(), PROGRAMS / "queued_tasks.py"]
    subprocess.run(client, env=environment, check=True)
    with attached(worker.pid):
        subprocess.run(client, env=environment, check=True)
    print(support.run("report", "--view", "requests").stdout)
    found, why = (
        routes(),
        support.run_json("why", "--request", "*archive" if pool == "prefork" else "archive"),
    )
    assert why["causes"][0]["place"].startswith(
        f"archive ({line_of('queued_tasks.py', 'archives')})"
    )
    assert b"planted" not in decompressed("trace.loom")
    if pool == "prefork":
        assert {name: it["count"] for name, it in found.items()} == {
            "shop.count": 20,
            "shop.archive": 1,
        }
        assert found["shop.archive"]["max_ns"] >= 300 * MS and not why["sampled_edges"]
    else:
        assert found["archive"]["sampled"] and why["sampled_edges"]


@on("kind", ["sync", "threaded", "gevent", "asyncio", "uvloop"], "threaded")
@support.sampled
def test_a_request_over_tls_is_named_for_its_handler(spawn, environment, kind):
    server = Server(spawn, environment, kind, is_tls=True)
    server.ask(["/slow"])
    with attached(server.pid):
        server.ask(["/healthy"] * 5)
        server.ask(["/slow", "/slow"])
    print(support.run("report", "--view", "requests").stdout)
    requests, _ = exchanges()
    names = [request["name"] for request in requests[5:]]
    assert len(requests) == 7
    if kind in ("sync", "threaded"):
        assert names == ["slow"] * 2
    else:
        # Suspended tasks may not be sampled before the request needs its name.
        assert "slow" in names and set(names) <= {"slow", "[unknown handler]"}
    assert all(request["end"] - request["start"] >= 300 * MS for request in requests[5:])
    assert support.run_json("why", "--request", "slow")["causes"][0]["function"] == "slow"


@pytest.mark.exhaustive
@support.sampled
def test_a_request_over_http_2_is_found_in_samples_beside_a_database(spawn, environment):
    server = Server(spawn, environment, "hypercorn", is_tls=True)
    address = f"https://{LOOPBACK}:{server.port}"
    client = """
        const session = require("http2").connect(process.argv[1]);
        const ask = (path) =>
            new Promise((done) => session.request({":path": path}).resume().on("end", done));
        Promise.all(["/slow", "/slow", "/one"].map(ask)).then(() => session.close());
    """
    trusting = {"NODE_EXTRA_CA_CERTS": "certificate.pem"}
    with attached(server.pid, postgres_pid(environment)):
        subprocess.run([support.tool("node"), "-e", client, address], env=trusting, check=True)
    print(support.run("report", "--view", "requests").stdout)
    found = routes()
    assert (found["slow"]["count"], found["slow"]["sampled"]) == (2, True)
    assert not found["SELECT price FROM items WHERE id = ?"]["sampled"]
    assert support.run_json("why")["subject"] == "slow"


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server { listen %s; location / { include /etc/nginx/uwsgi_params; %s; } }
}
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("behind", ["gunicorn", "uwsgi"])
def test_a_request_is_followed_through_nginx(spawn, environment, behind):
    server = Server(spawn, environment, "threaded")
    upstream, pid = f"proxy_pass http://{LOOPBACK}:{server.port}", server.pid
    if behind == "uwsgi":
        flags = ["--socket", "app.sock", "--module", "served_wsgi", "--buffer-size=16384"]
        uwsgi = [service_python(), "-c", "import pyuwsgi; pyuwsgi.run()", "--disable-logging"]
        pid = spawn(*uwsgi, *flags, env=environment).pid
        upstream = "uwsgi_pass unix:app.sock"
    server.port = free_port()
    Path("nginx.conf").write_text(NGINX % (f"{LOOPBACK}:{server.port}", upstream))
    nginx = spawn(support.tool("nginx"), "-e", "stderr", "-p", Path.cwd(), "-c", "nginx.conf")
    until(server.is_up)
    headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "Cookie": "planted"}
    with attached(nginx.pid, pid):
        server.ask(["/orders/1?planted", "/orders/2"] * 5, "POST", body="planted" * 900)
        server.ask(["/slow"], headers=headers)
    requests, calls = exchanges()
    expected = {"POST /orders/{id}": 10, "GET /slow": 1}
    for is_nginx in True, False:
        served = [request for request in requests if (request["pid"] == nginx.pid) == is_nginx]
        assert names_of(served) == expected and served[-1]["trace_id"] == TRACE_ID
        assert names_of(served, "status") == {200: 6, 404: 5}
    assert names_of(calls, "operation") == expected
    print(support.run("why", "--pid", nginx.pid).stdout)
    assert support.run_json("why", "--pid", nginx.pid)["causes"][0]["function"] == "slow"
    assert b"planted" not in decompressed("trace.loom")


MYSQL_CLIENT = """
import sys, mysql.connector, pymysql
sys.stdin.read()
where = {"host": "127.0.0.1", "port": int(sys.argv[1]), "user": "root", "password": "planted"}
with pymysql.connect(**where, ssl_disabled=True) as database, database.cursor() as cursor:
    for number in range(3):
        cursor.execute("SELECT %s AS a, REPEAT(%s, 9000)", [number, "planted"])
    cursor.execute("SELECT SLEEP(0.2), %s", ["it's planted"])
with mysql.connector.connect(**where, ssl_disabled=True) as database:
    cursor = database.cursor(prepared=True)
    for number in range(4):
        cursor.execute("SELECT CONCAT(?, ?) AS b", [number, "planted"])
        cursor.fetchall()
"""


@pytest.mark.exhaustive
def test_mariadb_and_its_clients():
    port, data = free_port(), Path("data").resolve()
    data.mkdir()
    flags = ["--no-defaults", "--user=root", f"--datadir={data}", f"--socket={data}/s"]
    flags += ["--skip-grant-tables", f"--bind-address={LOOPBACK}", f"--port={port}"]
    flags += ["--skip-innodb", "--default-storage-engine=myisam"]
    Path("client.py").write_text(MYSQL_CLIENT)
    client = [service_python(), "client.py", str(port)]
    with running(support.tool("mariadbd"), *flags, stop=signal.SIGTERM) as server:
        until(lambda: subprocess.run(client, input=b"", capture_output=True).returncode == 0)
        with subprocess.Popen(client, stdin=subprocess.PIPE) as job:
            with attached(server.pid, job.pid):
                job.communicate()
    requests, calls = exchanges()
    print(support.run("report", "--view", "outbound").stdout)
    sleep = "SELECT SLEEP(?), …"
    expected = {"SELECT ? AS a, REPEAT(?)": 3, sleep: 1, "SELECT CONCAT(?) AS b": 4}
    assert names_of(requests).items() >= expected.items()
    assert names_of(calls, "operation").items() >= expected.items()
    assert all(it["duration_ns"] >= 200 * MS for it in calls if it["operation"] == sleep)
    assert b"planted" not in decompressed("trace.loom")


QUEUED_CLIENT = """
import os, socket, sys, time
def command(*words):
    return b"*%d\\r\\n" % len(words) + b"".join(b"$%d\\r\\n%s\\r\\n" % (len(w), w) for w in words)
def look_up():
    quick.sendall(command(b"GET", b"a"))
    quick.recv(99)
slow, quick = (socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(2))
sys.stdin.read()
slow.sendall(command(b"DEBUG", b"SLEEP", b"1"))
sleeps = {"x86_64": ("35", "230"), "aarch64": ("101", "115")}[os.uname().machine]
while open(f"/proc/{sys.argv[2]}/syscall").read().split()[0] not in sleeps:
    time.sleep(0.002)
look_up()
slow.recv(99)
"""


def test_what_redis_does_for_another_client_is_a_queue(spawn):
    port = free_port()
    flags = ["--bind", LOOPBACK, "--port", port, "--save", "", "--enable-debug-command", "yes"]
    redis = spawn(support.tool("redis-server"), *flags, stdout=subprocess.DEVNULL)
    until(lambda: is_listening(port))
    client = spawn(support.interpreter("system"), "-c", QUEUED_CLIENT, port, redis.pid)
    with attached(redis.pid, client.pid):
        client.communicate()
    print(support.run("why", "--function", "look_up").stdout)
    cause = support.run_json("why", "--function", "look_up")["causes"][0]
    assert (cause["request"], cause["reason"]) == ("DEBUG", "sleep")
    call, queue = cause["via"]
    assert call["outbound"]["operation"] == queue["request"] == "GET" and queue["queued_at_server"]


LOCKED_FILE = """
import fcntl, os, sys, threading
def take_lock():
    with open("zorblax/ledger.db") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
held = open("zorblax/ledger.db")
fcntl.flock(held, fcntl.LOCK_EX)
threading.Timer(0.5, held.close).start()
take_lock()
def open_fifo():
    os.close(os.open("zorblax/fifo", os.O_RDONLY))
os.mkfifo("zorblax/fifo")
threading.Timer(0.5, os.open, ["zorblax/fifo", os.O_WRONLY]).start()
open_fifo()
"""


@support.sampled
def test_a_wait_for_a_file_names_it(capture):
    path = Path("zorblax/ledger.db").resolve()
    path.parent.mkdir()
    path.touch()
    Path("locks.py").write_text(LOCKED_FILE)
    support.run("record", "--capture", capture, "--", support.interpreter("system"), "locks.py")
    assert f"waited for {path} in take_lock" in support.run("why", "--function=take_lock").stdout
    assert f"for {path}\n" in support.run("report", "--view", "waits").stdout
    why = support.run_json("why", "--function=open_fifo")
    assert why["parts"][0]["outbound"]["peer"] == "zorblax/fifo"
    support.run("export", "--format=loom", "--redact", "-o", "redacted.loom")
    assert b"ledger" not in decompressed("redacted.loom")


WAITING_CLIENT = """
import socket, sys
def fetch(family, address, timeout):
    with socket.socket(family) as connection:
        connection.settimeout(timeout)
        connection.connect(address)
        connection.recv(1)
def over_tcp():
    fetch(socket.AF_INET, ("127.0.0.1", int(sys.argv[1])), 60)
def over_unix():
    fetch(socket.AF_UNIX, "slow.sock", None)
over_tcp()
over_unix()
"""


@support.sampled
def test_without_the_kernel_a_wait_on_a_socket_names_its_peer():
    def hang_up_late(*listeners):
        for listener in listeners:
            with listener, listener.accept()[0]:
                threading.Event().wait(0.4)

    tcp = socket.create_server((LOOPBACK, 0))
    port = tcp.getsockname()[1]
    unix = socket.create_server("slow.sock", family=socket.AF_UNIX)
    threading.Thread(target=hang_up_late, args=(tcp, unix), daemon=True).start()
    Path("client.py").write_text(WAITING_CLIENT)
    support.run(
        "record", "--capture=portable", "--", support.interpreter("system"), "client.py", port
    )
    print(support.run("report").stdout)
    for function, peer in {"over_tcp": f"{LOOPBACK}:{port}", "over_unix": "slow.sock"}.items():
        cause = support.run_json("why", "--function", function)["causes"][0]
        assert cause["outbound"] == {"peer": peer, "operation": ""}
