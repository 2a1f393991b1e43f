"""torch's own idea of the accelerator, in the same form on every release."""

import torch

from .releases import RELEASE


def is_built(device_module: object) -> bool:
    """Every build has torch.cuda, torch.xpu and torch.mtia, whether or not it can use them."""
    return bool(getattr(device_module, "_is_compiled", lambda: True)())


def privateuse1_name() -> str:
    return torch.device("privateuseone").type


def _as_later_releases_would() -> torch.device | None:
    """torch 2.6 starts each driver to look for a device, and raises if it finds none."""
    if privateuse1_name() != "privateuseone":
        return torch.device(privateuse1_name())
    built = {
        "mtia": is_built(torch.mtia),
        "cuda": torch.backends.cuda.is_built(),
        "xpu": is_built(torch.xpu),
        "mps": torch.backends.mps.is_built(),
        "hpu": hasattr(torch, "hpu"),
    }
    return next((torch.device(name) for name, is_there in built.items() if is_there), None)


# Starts no runtime.
torchs_accelerator = (
    torch.accelerator.current_accelerator if RELEASE >= (2, 7) else _as_later_releases_would
)
