"""Which release of torch this is. Importing this file refuses one that is too old."""

import re

import torch

RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if RELEASE < (2, 6) or not hasattr(torch, "accelerator"):
    raise ImportError(
        "torch_accel_ext needs torch 2.6 or later, the first with torch.accelerator, "
        f"but this is torch {torch.__version__}"
    )
