"""A plug-in for another project's pytest. It picks the tests that want the GPUs, and notes results.

Those are the tests that run on this machine, and not on a smaller one.
"""

import gc
import json
import os
import zlib
from pathlib import Path

import pytest
from _pytest.skipping import evaluate_skip_marks

RESULTS = Path(os.environ["SUITE_RESULTS"])
found = {"runnable": [], "outcomes": {}}


def is_runnable(item):
    by_unittest = any(getattr(x, "__unittest_skip__", False) for x in (item.obj, item.cls))
    return not (by_unittest or evaluate_skip_marks(item))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(is_runnable, items)
    found["runnable"] = [item.nodeid for item in items]
    if smaller := os.environ.get("SUITE_SMALLER"):
        known, share = (
            set(json.loads(Path(smaller).read_text())["runnable"]),
            os.environ["SUITE_SHARE"],
        )
        items[:] = [
            item
            for item in items
            if item.nodeid not in known and zlib.crc32(item.nodeid.encode()) % int(share) == 0
        ]
    gc.freeze()


def pytest_runtest_setup():
    gc.collect()  # A test that counts memory must not find the garbage of one before it.


def pytest_runtest_logreport(report):
    is_result = report.when == "call" or not report.passed
    if is_result and found["outcomes"].get(report.nodeid, "passed") == "passed":
        found["outcomes"][report.nodeid] = report.outcome


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        RESULTS.write_text(json.dumps(found))
