"""Asks a short-lived child process, so that the real runtime decides visibility and order."""

import ast
import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._support import processes
from .base import Backend
from .libcuda import ANSWER_MARK, LIFETIME_VARIABLE

_ANSWER = re.compile(rb"^%s(.*)\n" % ANSWER_MARK.encode(), re.MULTILINE)
# What decides which libraries and modules a child loads.
_LOADING = re.compile(r"^(LD_|DYLD_|PYTHON|PATH$)")
# The variables as they were last seen. A change replaces this object.
_latest: dict[Any, Any] | None = None
# For each question: its one answer, and the lock under which each process's threads ask for it.
_slots: dict[object, tuple[list[Any], dict[int, threading.Lock]]] = {}


def is_this_one() -> bool:
    """A child answers in its own process, and never starts another."""
    return LIFETIME_VARIABLE in os.environ


def forget() -> None:
    """For an answer that holds an error, which may pass."""
    global _latest
    _slots.clear()
    _latest = None


def _raw_environment() -> Any:
    """Python's own private dict behind os.environ, which compares without decoding each item."""
    return getattr(os.environ, "_data", os.environ)


def _snapshot() -> dict[Any, Any]:
    global _latest
    latest, now = _latest, _raw_environment().copy()
    if latest is None or latest != now:
        _latest = latest = now
    return latest


def watch() -> Callable[[], bool]:
    """A function that says whether every answer from now on would still be the kept one.

    It fails for good once `ask` has seen other variables, even if those change back.
    """
    began = _snapshot()
    return lambda: _latest is began and _raw_environment() == began


def ask(
    backend: Backend, arguments: Sequence[str], timeout: float, env: Mapping[str, str] | None = None
) -> Any:
    """What `python *arguments` passes to `answer`. Kept while the variables it reads stay."""
    python = processes.interpreter()
    if is_this_one() or not python:
        raise backend.must_start_here("this program has no interpreter to run as a child process")
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in _snapshot().items()}
    environment.update(env or {})
    read = (v for v in environment.items() if backend.reads.search(v[0]) or _LOADING.match(v[0]))
    answers, locks = _slots.setdefault((*arguments, frozenset(read)), ([], {}))
    label = f"the child process that lists {backend.type!r} devices"
    lock, began = locks.setdefault(os.getpid(), threading.Lock()), time.monotonic()
    if not lock.acquire(timeout=timeout):
        raise processes.ChildError(f"{label} gave no answer within {timeout:g} s")
    try:
        if not answers:
            environment[LIFETIME_VARIABLE] = str(math.ceil(timeout) + 1)
            command = [python, *arguments]
            output = processes.run(label, command, timeout, environment, _ANSWER.search, began)
            answers.append(ast.literal_eval(_ANSWER.findall(output)[0].decode().strip()))
        return answers[0]
    finally:
        lock.release()
