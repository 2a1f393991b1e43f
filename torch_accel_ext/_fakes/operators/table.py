"""The one table of the cards' rules. `rules/` and the kernels that the CPU lacks fill it.

A rule is a function that gets a `Call`, and raises or returns the results. It usually has
`call.run()` make them, which goes on to the operator's next rule and at last to the CPU's kernel.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import torch

from ..._properties import DeviceProperties
from ..._support.marks import never_compiled
from ..runtime import native
from ..runtime.machine import Machine, machine_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
HALVES = torch.float16, torch.bfloat16


class Scope(enum.Enum):
    ANY = "every fake"
    CUDA = "NVIDIA's and AMD's cards, whose kernels are built from one source"
    NVIDIA = "what only its own libraries or architectures have"
    MPS = "mps"
    XPU = "xpu"

    def has_type(self, device_type: str) -> bool:
        is_cudas = self in (Scope.CUDA, Scope.NVIDIA) and device_type == "cuda"
        return self is Scope.ANY or is_cudas or self.value == device_type

    def has(self, machine: Machine) -> bool:
        is_vendors = self is not Scope.NVIDIA or machine.vendor == "nvidia"
        return self.has_type(machine.type) and is_vendors


@dataclasses.dataclass(frozen=True)
class When:
    """The calls that a rule must see: those that meet any of these. Without any, it is all.

    It only saves time. A rule also gets the calls that its operator's other rules ask for.
    """

    dtypes: Collection[torch.dtype] = ()  # An argument has one of these.
    signatures: Collection[tuple[torch.dtype, ...]] = ()  # As `facts.signature` gives them.
    strided: bool = False  # An argument is not contiguous.
    on_cpu: bool = False  # An argument is a tensor of the CPU's.
    deterministic: bool = False
    least_elements: int = 0  # An argument has so many.


class Rule(NamedTuple):
    function: Callable[[Call], Any]
    scope: Scope
    when: When


class Explanation(NamedTuple):
    function: Callable[[Machine, str, str], Exception | None]
    scope: Scope


# By a name such as "aten::mm.out", "aten::mm.default", or "aten::mm" for all its overloads.
RULES: dict[str, list[Rule]] = collections.defaultdict(list)
EXPLANATIONS: dict[str, list[Explanation]] = collections.defaultdict(list)
PLACES: dict[str, dict[str, str]] = {}  # The name of a `native.Place` for some arguments.
WAITS: dict[str, set[str]] = collections.defaultdict(
    set
)  # Names of a `native.Wait`, for each call.


class Call:
    """`call["self"]` is an argument, by its name in the operator's schema."""

    def __init__(self, plain: native.Call, machine: Machine, rules: list[Rule]) -> None:
        self.op, self.device, self.machine = plain.op.partition("::")[2], plain.device, machine
        self.arguments = plain.arguments()
        self._plain, self._rules = plain, rules
        self._changes: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def card(self) -> DeviceProperties:
        return self.machine.cards[self.device.index]

    @property
    def positional(self) -> list[Any]:
        return [self[p.name] for p in schema_of(self.op).arguments if not p.kwarg_only]

    @property
    def keywords(self) -> dict[str, Any]:
        return {p.name: self[p.name] for p in schema_of(self.op).arguments if p.kwarg_only}

    def wait(self, how: native.Wait) -> None:
        """Says that the host waits for the stream in this call."""
        self._plain.wait(how)

    def run(self, /, **changes: Any) -> Any:
        """The results without this rule, if need be with other arguments."""
        if not self._rules:
            return self._plain.run(self._changes | changes)
        inner = object.__new__(Call)
        vars(inner).update(vars(self), arguments=self.arguments | changes)
        inner._changes, inner._rules = self._changes | changes, self._rules[1:]
        return self._rules[0].function(inner)


def require(holds: object, words: str, kind: type[Exception] = RuntimeError) -> None:
    if not holds:
        raise kind(words)


def type_name(tensor: torch.Tensor) -> str:
    """Its dtype as torch's errors name it, such as Half."""
    return tensor.type().split(".")[-1].removesuffix("Tensor")


@functools.cache
def schema_of(op: str) -> Any:
    name, _, overload = op.partition(".")
    return torch._C._get_schema(f"aten::{name}", overload)


def _qualified(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def rule(names: str, scope: Scope, **when: Any) -> Callable[[_Function], _Function]:
    """Adds a rule for these operators. The options are the fields of `When`."""

    def add(function: _Function) -> _Function:
        for name in _qualified(names):
            RULES[name].append(Rule(function, scope, When(**when)))
        return function

    return add


def put_first(name: str, new: Rule) -> None:
    """Adds a rule for one overload, outside all others. Its type's kernels must not exist yet."""
    RULES[name if "." in name else f"{name}.default"].insert(0, new)
    rules_of.cache_clear()


def kernel(names: str, scope: Scope = Scope.ANY) -> Callable[[_Function], _Function]:
    """Adds a rule that does all the work. It has the schema's parameters."""

    def add(function: _Function) -> _Function:
        rule(names, scope)(lambda call: function(*call.positional, **call.keywords))
        return function

    return add


def explains(names: str, scope: Scope) -> Callable[[_Function], _Function]:
    """Adds a function that may give the card's error in place of the CPU's.

    It gets the machine, the operator and the CPU's words. `*` is every operator.
    """

    def add(function: _Function) -> _Function:
        for name in _qualified(names):
            EXPLANATIONS[name].append(Explanation(function, scope))
        return function

    return add


@functools.cache
def rules_of(name: str, device_type: str) -> list[Rule]:
    """Those for the overload come first."""
    op, _, overload = name.partition(".")
    found = *RULES.get(f"{op}.{overload or 'default'}", ()), *RULES.get(op, ())
    return [rule for rule in found if rule.scope.has_type(device_type)]


def trigger_of(name: str, device_type: str) -> native.Trigger | None:
    if not (whens := [rule.when for rule in rules_of(name, device_type)]):
        return None
    return native.Trigger(
        always=When() in whens,
        if_deterministic=any(when.deterministic for when in whens),
        if_strided=any(when.strided for when in whens),
        if_on_cpu=any(when.on_cpu for when in whens),
        dtypes=[dtype for when in whens for dtype in when.dtypes],
        least_elements=min(filter(None, (when.least_elements for when in whens)), default=0),
        signatures=[signature for when in whens for signature in when.signatures],
    )


@never_compiled
def apply(plain: native.Call) -> Any:
    machine = machine_of(plain.device)
    rules = [rule for rule in rules_of(plain.op, machine.type) if rule.scope.has(machine)]
    with torch._C.DisableTorchFunction():
        return Call(plain, machine, rules).run()


def explain(machine: Machine, op: str, words: str) -> None:
    """Raises the card's error, if it is another than the CPU's."""
    for function, scope in (*EXPLANATIONS.get(op, ()), *EXPLANATIONS["aten::*"]):
        if error := scope.has(machine) and function(machine, op, words):
            raise error
