"""The package's own exceptions."""


class NoAcceleratorError(RuntimeError):
    """There is no accelerator, or the one built in has no driver or no visible device."""

    __module__ = "torch_accel_ext"


class UnsupportedBackendError(NotImplementedError):
    """The backend cannot answer this question about its devices."""

    __module__ = "torch_accel_ext"
