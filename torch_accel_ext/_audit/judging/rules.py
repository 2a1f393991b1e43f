"""What the caller asks of the job."""

import dataclasses
import re
from typing import Any

from ..._properties import fits


@dataclasses.dataclass
class Rules:
    require_name: Any = None
    allow_shared: bool = False
    strict: bool = False
    devices_per_host: int | None = None

    def __post_init__(self) -> None:
        if (name := self.require_name) is not None:
            if not isinstance(getattr(name, "pattern", name), str):
                raise TypeError(f"require_name must be a regular expression, not {name!r}")
            try:
                self.require_name = re.compile(name)
            except re.error as error:
                raise ValueError(f"require_name {name!r} is malformed: {error}") from None
        for name in ("allow_shared", "strict"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, not {flag!r}")
        if (count := self.devices_per_host) is not None:
            if not fits(count, int):
                raise TypeError(f"devices_per_host must be an int, not {count!r}")
            if count < 0:
                raise ValueError(f"devices_per_host must be at least 0, not {count}")

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"require_name": self.require_name and self.require_name.pattern}
