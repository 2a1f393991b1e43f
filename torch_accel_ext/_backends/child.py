"""Asks a short-lived child process, so that the real runtime decides visibility and order."""

import ast
import functools
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _child
from .base import Backend
from .libcuda import ANSWER_MARK, LIFETIME_VARIABLE

_ANSWER = re.compile(rb"^%s(.*)\n" % ANSWER_MARK.encode(), re.MULTILINE)


def is_this_one() -> bool:
    """A child answers in its own process, and never starts another."""
    return LIFETIME_VARIABLE in os.environ


def forget() -> None:
    """For an answer that holds an error, which may pass."""
    _slot.cache_clear()


def ask(
    backend: Backend, arguments: Sequence[str], timeout: float, env: Mapping[str, str] | None = None
) -> Any:
    """What `python *arguments` passes to `answer`. Asked once for each environment."""
    if is_this_one() or not _child.has_python():
        raise backend.must_start_here("this program has no interpreter to run as a child process")
    environment = {**os.environ, **(env or {})}
    known = _slot(tuple(arguments), frozenset(environment.items()))
    if not known:
        output = _child.run(
            f"the child process that lists {backend.type!r} devices",
            [sys.executable, *arguments],
            timeout,
            {**environment, LIFETIME_VARIABLE: str(math.ceil(timeout) + 1)},
            is_complete=_ANSWER.search,
        )
        known.append(ast.literal_eval(_ANSWER.findall(output)[0].decode().strip()))
    return known[0]


@functools.lru_cache(maxsize=32)
def _slot(*key: object) -> list[Any]:
    """A place for one answer. No list of the variables that a runtime reads is complete."""
    return []
