"""`extends`: a policy is a stack of layers, each merged over the one before."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import TypeGuard, TypeVar

from retry_proxy.config.document import Document
from retry_proxy.config.policy_schema import BackoffSection, PolicySection
from retry_proxy.config.problems import KeyPath
from retry_proxy.config.section import Section

S = TypeVar("S", bound=Section)

DEFAULT = "default"


@dataclass(frozen=True, slots=True)
class Layer:
    """One policy in a stack of `extends`."""

    name: str | None  # None for a policy written in a route
    path: KeyPath | None  # its place in the file; None for a built-in one
    section: PolicySection


@cache
def presets() -> dict[str, PolicySection]:
    file = Path(__file__).with_name("presets.yaml")
    root = Document(file.name, file.read_bytes(), lambda _: None).root
    return {name: PolicySection.model_validate(policy) for name, policy in root.items()}


def layers(policies: Mapping[str, PolicySection], home: KeyPath, top: Layer) -> list[Layer]:
    """The stack from the built-in `default` up to `top`, in the file whose place is `home`.

    A name means the file's policy the first time that it comes up, and the built-in one after
    that. So a file's `default` starts from ours, and its `batch` may extend our `batch`.
    """
    stack, used = [top], {top.name}
    while stack[-1].path is not None or stack[-1].name != DEFAULT:
        name = stack[-1].section.extends or DEFAULT
        if name in policies and name not in used:
            stack.append(Layer(name, (*home, "policies", name), policies[name]))
        else:
            name = name if name in presets() else DEFAULT
            stack.append(Layer(name, None, presets()[name]))
        used.add(name)
    return stack[::-1]


def merge_all(stacks: list[list[Layer]]) -> Iterator[PolicySection]:
    """Stacks whose layers say the same get the very same policy."""
    merged: dict[tuple[int, ...], PolicySection] = {}
    for stack in stacks:
        key = tuple(id(it.section) for it in stack if it.section.model_fields_set - {"extends"})
        if key not in merged:
            merged[key] = reduce(_over, (layer.section for layer in stack))
        yield merged[key]


def origin(stack: Sequence[Layer], key: KeyPath) -> Layer | None:
    """The layer that gives a key its value; None if that is the key's default."""
    for layer in reversed(stack):
        value: object = layer.section
        for step in key:
            if value is None:
                return None  # switched off here, so nothing below counts
            if not merges(value):
                return layer
            if step not in value.model_fields_set:
                break
            value = getattr(value, str(step))
        else:
            return layer
    return None


def place(stack: Sequence[Layer], key: KeyPath) -> KeyPath | None:
    """Where the file gives a key its value; None if that is built in."""
    layer = origin(stack, key)
    return (*layer.path, *key) if layer and layer.path else None


def merges(value: object) -> TypeGuard[Section]:
    """Mappings merge; lists, `backoff` and `off` replace."""
    return isinstance(value, Section) and not isinstance(value, BackoffSection)


def _over(base: S, top: S) -> S:
    changes = {}
    for name in top.model_fields_set:
        old, new = getattr(base, name), getattr(top, name)
        changes[name] = _over(old, new) if merges(old) and merges(new) else new
    return base.model_copy(update=changes)
