"""The Parquet tables, and the queries of docs/reference/sql.md on DuckDB and on Spark."""

import hashlib
import json
import re
import sys
from collections import Counter

import loomfile
import pytest
import support
from loomfile import MS

DOCS = (support.ROOT / "docs" / "reference" / "sql.md").read_text()
SELF_TIME, WITH_CALLEES, REGRESSION, WAITS = re.findall(r"```sql\n(.*?)```", DOCS, re.DOTALL)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The folder of tables, and its traces: two releases, and a real recording."""
    folder = tmp_path_factory.mktemp("fleet")
    old = loomfile.story(host="a")
    new = loomfile.story("/opt/elsewhere/app.py", host="b")
    slow = new.stack(new.frame("validate", loomfile.PYTHON, "/opt/elsewhere/app.py", 71))
    new.samples(110, 220, new.thread(10, 10, "shop", "MainThread"), slow)
    traces = {"v41": old.write(folder / "a"), "v42": new.write(folder / "b"), "real": folder / "c"}
    support.run(
        "record", "-o", folder / "c", "--", sys.executable, support.WORKLOADS / "waits.py", 0.2
    )
    for label in [*traces, "v41"]:
        support.run(
            "export", traces[label], "-f", "parquet", "-o", folder / "tables", "--label", label
        )
    return folder / "tables", list(traces.values())


def on_duckdb(folder):
    connection = support.package("duckdb").connect()
    for table in folder.iterdir():
        connection.execute(f"CREATE VIEW {table.name} AS FROM '{table}/*.parquet'")
    return lambda sql: connection.execute(sql).fetchall()


@pytest.fixture(params=["duckdb", "spark"])
def engine(request, fleet, monkeypatch):
    if request.param == "duckdb":
        yield on_duckdb(fleet[0])
        return
    support.tool("java")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    builder = support.package("pyspark.sql").SparkSession.builder.master("local[1]")
    settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "1"}
    spark = builder.config(map=settings).getOrCreate()
    for table in fleet[0].iterdir():
        spark.read.parquet(str(table)).createOrReplaceTempView(table.name)
    yield lambda sql: [tuple(row) for row in spark.sql(sql).collect()]
    spark.stop()


def test_the_documented_queries_agree_with_the_reports(fleet, engine):
    own, total, waited = Counter(), Counter(), Counter()
    for trace in fleet[1]:
        for function in support.run_json("report", trace, "--view", "cpu")["functions"]:
            own[function["name"]] += function["self_ns"]
            total[function["name"]] += function["total_ns"]
        for wait in support.run_json("report", trace, "--view", "waits")["waits"]:
            waited[wait["reason"]] += wait["blocked_ns"]

    rows = engine(SELF_TIME)
    assert {name: nanos for name, nanos, _ in rows} == +own
    assert ("hold_lock", own["hold_lock"], 3 if own["hold_lock"] > 80 * MS else 2) in rows
    totals = dict(engine(WITH_CALLEES))
    assert all(totals[name] == total[name] for name in ["serve", "pack", "hold_lock", "validate"])
    assert engine(REGRESSION)[0] == ("validate", 50)
    assert {reason: nanos for reason, nanos, _ in engine(WAITS) if nanos} == +waited


def test_stack_ids_come_from_content_as_documented(fleet):
    def digest(data):
        return hashlib.sha1(data).digest()[:8]

    stack = bytes(8)
    for frame in ["serve python app.py 12", "pack python app.py 41", "deflate native libz.so 0"]:
        stack = digest(stack + digest(frame.replace(" ", "\0").encode()))
    expected = int.from_bytes(stack, "little", signed=True)
    sql = "SELECT DISTINCT host, stack_id FROM samples WHERE function = 'deflate' ORDER BY host"
    assert on_duckdb(fleet[0])(sql) == [("a", expected), ("b", expected)]


def test_the_other_tables_hold_the_story(fleet):
    query = on_duckdb(fleet[0])

    def rows(columns, table, condition="true"):
        return query(f"SELECT {columns} FROM {table} WHERE host = 'a' AND {condition} ORDER BY ALL")

    assert rows(
        "time_ns, blocked_ns, runnable_ns, function, waker_thread", "waits", "reason = 'lock'"
    ) == [(30 * MS, 49 * MS, MS, "wait_lock", "holder")]
    assert rows("function, depth, duration_ns, self_ns", "calls") == [
        ("parse", 1, 28 * MS, 28 * MS),
        ("serve", 0, 100 * MS, 72 * MS),
    ]
    assert rows("duration_ns // 1000000", "marks") == [(0,), (8,), (100,)]
    assert rows("max(duration_ns), count(*)", "presents") == [(70 * MS, 4)]
    assert rows("pid, name, parent_pid, start_ns", "processes") == [(10, "shop", 1, 0)]
    assert rows("label, lost_events, complete", "traces") == [("v41", 3, 1)]
    assert json.loads(rows("fields", "events", "name = 'open'")[0][0])["size"] == 42
    assert rows("count(*)", "events") == [(support.run_json("info", fleet[1][0])["events"],)]


def test_every_column_is_documented(fleet):
    for table in fleet[0].iterdir():
        documented = re.search(rf"^\| `{table.name}`.*", DOCS, re.MULTILINE)[0]
        names = support.package("pyarrow.parquet").read_table(table).column_names
        common = {"host", "trace_id", "time_ns", "pid", "tid", "process", "thread"}
        assert [name for name in set(names) - common if f"`{name}`" not in documented] == []
