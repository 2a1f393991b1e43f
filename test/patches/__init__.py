"""Tests of the series in patches/. They compile and run its own lines, and keep no copy."""

import sys

from helpers import ROOT

# For `tools`, which is not installed. It goes last so as not to hide an installed torch_accel_ext.
sys.path.append(str(ROOT))
