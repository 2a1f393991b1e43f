"""Which floating types each vendor's hardware computes in. A type that is not listed is unknown."""

import re

from .._support.marks import constant_when_compiled

_FP8 = "float8_e4m3fn", "float8_e5m2"
_FP8_FNUZ = "float8_e4m3fnuz", "float8_e5m2fnuz"
_MICROSCALING = "float8_e8m0fnu", "float4_e2m1fn_x2"
_NARROW = *_FP8, *_FP8_FNUZ, *_MICROSCALING
_USUAL = "float64", "float32", "float16"
BY_ARCHITECTURE = "bfloat16", *_NARROW  # The types in which AMD's cards differ.
_ALL = *_USUAL, *BY_ARCHITECTURE

# The first compute capability that has each type.
_NVIDIA = {
    **dict.fromkeys(("float64", "float32"), (1, 3)),
    "float16": (5, 3),
    "bfloat16": (8, 0),
    **dict.fromkeys(_FP8, (8, 9)),
    **dict.fromkeys(_MICROSCALING, (10, 0)),
}
# For each other vendor: a pattern for AMD's architecture or the others' name, the types that such
# a device has, and the types that it is known to lack. The first pattern that matches counts.
_OTHERS: dict[str | None, list[tuple[str, tuple[str, ...], tuple[str, ...]]]] = {
    "amd": [
        (r"gfx94[012]$", (*_USUAL, "bfloat16", *_FP8_FNUZ), _ALL),
        (r"gfx(950|1250(-strict)?)$", (*_USUAL, "bfloat16", *_FP8, *_MICROSCALING), _ALL),
        (r"gfx(117[01]|120\w)$", (*_USUAL, "bfloat16", *_FP8), _ALL),
        (r"gfx(90[8a]|11[05]\w)$", (*_USUAL, "bfloat16"), _ALL),
        (r"gfx(90[0269c]|10\d\w)$", _USUAL, _ALL),
        ("", ("float32",), ()),
    ],
    "intel": [
        (r"GPU Max|Arc.* B\d\d", (*_USUAL, "bfloat16"), _ALL),
        (r"Arc.* A\d\d", ("float32", "float16", "bfloat16"), _ALL),
        ("", ("float32",), ()),
    ],
    # Metal takes bfloat16, but Apple does not say which chips have hardware for it.
    "apple": [
        (r"Apple M[1-4]\b", ("float32", "float16"), ("float64", *_NARROW)),
        ("", ("float32", "float16"), ("float64",)),
    ],
}


@constant_when_compiled
def has_hardware(
    dtype: str,
    vendor: str | None,
    name: str,
    architecture: str | None,
    capability: tuple[int, int] | None,
    reported: tuple[tuple[str, bool | None], ...] | None,
) -> bool | None:
    if dtype in (answers := dict(reported or ())):
        return answers[dtype]
    if vendor == "nvidia" and dtype in _FP8_FNUZ:
        return False
    if vendor == "nvidia" and capability and dtype in _NVIDIA:
        return capability >= _NVIDIA[dtype]
    text = (architecture or "").partition(":")[0] if vendor == "amd" else name
    for pattern, has, lacks in _OTHERS.get(vendor, ()):
        if re.search(pattern, text):
            return True if dtype in has else False if dtype in lacks else None
    return None
