"""Counts every query of every worker, background threads included, and makes SQLite as slow as a busy server."""

import fcntl
import os
import time

QUERY_SECONDS = 0.04
AT_ONCE = 4


def meter(execute, sql, params, many, context):
    # One appended byte is an atomic count across processes, and its offset is this query's turn.
    path = os.environ["DEMO_QUERIES"]
    with open(path, "ab", buffering=0) as counter:
        counter.write(b".")
        turn = counter.tell()
    with open(f"{path}.{turn % AT_ONCE}", "w") as lane:
        fcntl.flock(lane, fcntl.LOCK_EX)
        time.sleep(QUERY_SECONDS)
        return execute(sql, params, many, context)


def attach(connection, **kwargs):
    if meter not in connection.execute_wrappers:  # Django reconnects the same object for each request
        connection.execute_wrappers.append(meter)
