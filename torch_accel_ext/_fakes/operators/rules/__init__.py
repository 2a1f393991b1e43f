"""The cards' rules, a file for each subject. Importing this puts the written ones into the table.

Lists are recorded from torch's own CUDA code, and only logic is written. A rule that comes earlier
here encloses a later one of the same operator.
"""

# ruff: noqa: F401
from . import (
    convolution,
    indexing,
    linalg,
    normalization,
    optimizers,
    products,
    recurrent,
    rounding,
    scaled_products,
    scratch,
    spectral,
    values,
    waits,
)
