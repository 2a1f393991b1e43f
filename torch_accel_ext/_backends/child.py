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
from .libcuda import ANSWER_MARK, LIFETIME_VARIABLE

_ANSWER = re.compile(rb"^%s(.*)\n" % ANSWER_MARK.encode(), re.MULTILINE)


def ask(
    label: str, arguments: Sequence[str], timeout: float, env: Mapping[str, str] | None = None
) -> Any:
    """What `python *arguments` passes to `answer`. Asked once for each environment."""
    environment = {**os.environ, **(env or {})}
    known = _slot(tuple(arguments), frozenset(environment.items()))
    if not known:
        output = _child.run(
            f"the child process that lists {label!r} devices",
            [sys.executable, *arguments],
            timeout,
            {**environment, LIFETIME_VARIABLE: str(math.ceil(timeout) + 1)},
            is_complete=_ANSWER.search,
        )
        known.append(ast.literal_eval(_ANSWER.findall(output)[0].decode()))
    return known[0]


@functools.lru_cache(maxsize=32)
def _slot(*key: object) -> list[Any]:
    """A place for one answer. No list of the variables that a runtime reads is complete."""
    return []
