"""Where a fake's sweep differs from the judge's or a real card's, once artefacts are set aside."""

import collections
import math
import re
from typing import Any, NamedTuple

Sweep = dict[str, Any]
# Errors that follow from a value that no kernel has computed, or from a library that does nothing.
_OF_EMPTY_KERNELS = re.compile(
    "float division by zero|info == 0|_M_default_append|infs or NaNs|cannot be negative|"
    "out of bounds for dimension 0 with size 0|non-empty list of Tensors|all rows of lengths|"
    "_STATUS_|bad_alloc|bad_array|nb_dims|libcuda.so cannot"
)
_LEFT_TO_CUDNN = re.compile(r"nn\.functional\.conv\w+\|u?int")
# The sizes of these operators' results are values that they read back.
SIZED_BY_VALUES = re.compile(
    "nonzero|unique|argwhere|masked_select|bincount|repeat_interleave|one_hot|getitem|combinations"
)
# No two devices need agree on these operators' values.
_UNSPECIFIED = re.compile(
    # They are left as they were, or drawn.
    r"empty|^rand|^(log_)?normal|uniform|bernoulli|cauchy|exponential|geometric|multinomial|rrelu|"
    r"(?i:dropout)|fractional|lowrank|attention_forward|"
    # Ties may fall either way, and a basis may have other signs.
    r"^(arg)?sort|topk|kthvalue|^mode|svd(?!vals)|eigh?$"
)


class Comparison(NamedTuple):
    compared: int
    artefacts: collections.Counter[str]  # The calls that were set aside, by the rule.
    # For each kind of difference, its operators, and for each of those its calls.
    differences: dict[str, dict[str, list[str]]]


def is_artefact(outcome: dict[str, Any]) -> bool:
    return bool(_OF_EMPTY_KERNELS.search(outcome.get("words", "")))


def compare(judge: Sweep, fake: Sweep) -> Comparison:
    artefacts, compared = collections.Counter[str](), 0
    differences: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for key, theirs in judge.items():
        name, sample, variant = key.split("|")
        base = f"{name}|{sample}|{'gradient' if 'gradient,' in variant else 'plain'}"
        if theirs is None:
            artefacts["the judge crashed"] += 1
        elif is_artefact(theirs):
            artefacts["an error that follows from a value that was not computed"] += 1
        elif key != base and (judge[base] is None or is_artefact(judge[base])):
            artefacts["a variant of such a call"] += 1
        elif _LEFT_TO_CUDNN.match(key) and "error" not in theirs:
            artefacts["a dtype that only cuDNN itself would refuse"] += 1
        else:
            compared += 1
            if kind := _difference(theirs, fake[key], not SIZED_BY_VALUES.search(name)):
                differences[kind][name].append(_detail(kind, key, theirs, fake[key]))
    return Comparison(compared, artefacts, differences)


def with_a_card(real: Sweep, fake: Sweep) -> Comparison:
    """Of the calls that the fake has made. It also compares values."""
    artefacts = collections.Counter[str]()
    differences: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for key, ours in fake.items():
        if key not in real:
            raise ValueError(f"the card's sweep lacks {key}: name its operators, beside its torch")
        name, theirs = key.partition("|")[0], real[key] or {"error": "a crash"}
        if kind := _difference(theirs, ours, has_sizes=True):
            differences[kind][name].append(_detail(kind, key, theirs, ours))
        elif "error" not in theirs and _UNSPECIFIED.search(name):
            artefacts["only the values, which are unspecified"] += 1
        elif "error" not in theirs and (pair := _unlike_values(key, theirs, ours)):
            differences["values"][name].append(
                _detail("values", key, *({"values": v} for v in pair))
            )
    return Comparison(len(fake), artefacts, differences)


def _unlike_values(key: str, theirs: Sweep, ours: Sweep) -> tuple[float, float] | None:
    """A float may be off by a share of its result's largest. cuDNN has float32 round to TF32."""
    for dtype, one, other in zip(theirs["dtype"], theirs["values"], ours["values"], strict=True):
        share = 0.05 if re.search("16|complex32|autocast", dtype + key) else 0.002
        share *= "float" in dtype or "complex" in dtype
        room = share * max([0.001, *(abs(x) for x in (*one, *other) if math.isfinite(x))])
        for x, y in zip(one, other, strict=True):
            if repr(x) != repr(y) and not abs(x - y) <= room:
                return x, y
    return None


def _detail(kind: str, key: str, *outcomes: Sweep | None) -> str:
    theirs, ours = (o and o.get(kind, o.get("words")) for o in outcomes)
    return f"{', '.join(key.split('|')[1:])}: {theirs} | {ours}"


def _difference(theirs: Sweep, ours: Sweep | None, has_sizes: bool) -> str | None:
    if ours is None:
        return "crash"
    if "error" in theirs or "error" in ours:
        return "laxer" if "error" not in ours else None if "error" in theirs else "stricter"
    kinds = ["device", "dtype"] + ["shape", "strides"] * has_sizes
    kinds.append("waits")
    return next((kind for kind in kinds if theirs[kind] != ours[kind]), None)
