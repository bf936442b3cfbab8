"""Gives work to one real library's pool, and prints the CPU time of the line that asked."""

import json
import os
import sys
import threading
import time

import numpy

random = numpy.random.default_rng(0)


def polars_job():
    import polars

    frame = polars.DataFrame({"k": random.integers(0, 500_000, 2_000_000)})
    frame = frame.with_columns(v=random.random(len(frame)))
    return lambda: frame.select(polars.col("v").rank().over("k")).sort("v")


def duckdb_job():
    import duckdb

    connection = duckdb.connect()
    connection.execute("CREATE TABLE t AS SELECT range AS n FROM range(3000000)")
    return lambda: connection.execute("SELECT count(DISTINCT md5(n::TEXT)) FROM t").fetchall()


def openblas_job():
    matrix = random.random((2500, 2500))
    return lambda: matrix @ matrix


def torch_job():
    import torch

    torch.set_num_threads(2)
    values = torch.rand(4_000_000)
    return lambda: [values.lgamma().shape for _ in range(20)]


def joblib_job():
    import joblib
    from sklearn.tree import DecisionTreeRegressor

    data = random.random((20_000, 8))
    fits = [joblib.delayed(DecisionTreeRegressor().fit)(data, data[:, 0]) for _ in range(4)]
    return lambda: joblib.Parallel(n_jobs=2)(fits)


def cpu_time():
    """With that of the children, whether or not they have ended."""
    total = time.process_time()
    for thread in threading.enumerate():
        with open(f"/proc/self/task/{thread.native_id}/children") as children:
            for child in children.read().split():
                with open(f"/proc/{child}/stat") as stat:
                    ticks = stat.read().rsplit(")", 1)[1].split()[11:13]
                total += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return total


job = globals()[f"{sys.argv[1]}_job"]()
start = cpu_time()
job()
print(json.dumps({"seconds": cpu_time() - start}))
