"""`pytest --fake-devices`."""

import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from . import VARIABLE

_HELP = "run on fake GPUs, such as 2xH100 or T4,H100:2GiB. An empty value means none"
# How a message quotes an error, such as that of a subprocess or of torch.compile's backend.
_QUOTED = re.compile(r"\b(?!ChildFailedError)(\w*(?:Error|Exception)): (.+)")


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("torch_accel_ext").addoption("--fake-devices", metavar="CARDS", help=_HELP)
    parser.addini("fake_devices", _HELP)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # Before any conftest.py, and before capturing.
def pytest_load_initial_conftests(early_config: Any) -> Generator[None, Any, None]:
    text = early_config.known_args_namespace.fake_devices
    if text is None:
        text = os.environ.get(VARIABLE, early_config.getini("fake_devices"))
    if text or os.environ.get(VARIABLE):
        os.environ[VARIABLE] = ""  # Or a wrong value would end the import.
        from torch_accel_ext.testing import _whole_process

        try:
            found = _whole_process.start(text)
        except ValueError as error:
            raise pytest.UsageError(f"cannot fake {text!r}: {error}") from None
        os.environ[VARIABLE] = text
        if found:
            early_config.pluginmanager.register(_OnFakes(found))
    yield


class _OnFakes:
    def __init__(self, description: str) -> None:
        self._description = description

    def pytest_report_header(self) -> str:
        return f"fake devices: {self._description}"

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)  # After xfail has had its say.
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        _skip_if_refused((yield).get_result(), call)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        _skip_if_refused(report, getattr(report, "call", None))


def _skip_if_refused(report: Any, call: Any) -> None:
    if not (report.failed and call and call.excinfo):
        return
    if refusal := _refusal_behind(call.excinfo.value):
        path, line = report.location[:2] if report.when != "collect" else (report.fspath, 0)
        report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, refusal)


def _refusal_behind(error: BaseException | None) -> str | None:
    """A refusal that the test has caught does not count: what failed afterwards may be a bug."""
    seen = set()  # `raise error from error` is common.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for kind, text in [(type(error).__name__, str(error)), *_QUOTED.findall(str(error))[-1:]]:
            if kind == "NeedsRealDeviceError":
                return str(text)
        error = error.__cause__
    return None
