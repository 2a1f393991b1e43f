"""What torch and pytest load of torch_accel_ext at each of their starts.

It lies outside that package, so that a program which asks for no fakes does not import it.
PYTEST_DONT_REWRITE, or pytest would warn where torch has been imported before it.
"""

import os

VARIABLE = "TORCH_ACCEL_EXT_FAKE_DEVICES"


def for_torch() -> None:
    """The package reads the variable at the end of its import, which may be under way."""
    if os.environ.get(VARIABLE):
        import torch_accel_ext  # noqa: F401
