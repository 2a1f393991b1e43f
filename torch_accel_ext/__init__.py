"""Ask what hardware a PyTorch program runs on, whatever the backend."""

from . import testing
from ._audit import AuditReport, Finding, audit
from ._errors import NoAcceleratorError, UnsupportedBackendError
from ._listing import find_device, list_devices
from ._properties import DeviceProperties
from ._queries import (
    current_accelerator,
    current_device_name,
    get_device_name,
    get_device_properties,
    get_device_uuid,
    install,
    is_accelerator,
    register_backend,
)

__all__ = [
    "AuditReport",
    "DeviceProperties",
    "Finding",
    "NoAcceleratorError",
    "UnsupportedBackendError",
    "audit",
    "current_accelerator",
    "current_device_name",
    "find_device",
    "get_device_name",
    "get_device_properties",
    "get_device_uuid",
    "install",
    "is_accelerator",
    "list_devices",
    "register_backend",
    "testing",
]
