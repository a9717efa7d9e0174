"""`extends` and `use`: how policies are laid over each other, and files joined to the main one.

Each file is checked by itself, so it keeps its own policies, and its problems keep their lines.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeGuard, TypeVar

from retry_proxy.config.document import Document
from retry_proxy.config.policy_schema import BackoffSection, PolicySection
from retry_proxy.config.problems import ConfigError, KeyPath, Problem
from retry_proxy.config.schema import FileSection, RouteSection, UseSection
from retry_proxy.config.section import Section
from retry_proxy.config.upstream_schema import UpstreamSection

S = TypeVar("S", bound=Section)

DEFAULT = "default"
MOST_ROUTES = 20_000
MOST_URLS = 50_000  # each route has a breaker for each of its URLs
MOST_RULES = 100_000  # each distinct policy has a copy of those that it inherits

# The other keys of an entry with `use` simply replace those of each route that it stands for.
_COMBINED = {"name", "match", "strip_prefix", "policy", "upstream"}


class Layer(NamedTuple):
    """One policy in a stack of `extends`."""

    name: str | None  # None for a policy written in a route
    path: KeyPath | None  # its place in the file; None for a built-in one
    section: PolicySection


@cache
def presets() -> dict[str, PolicySection]:
    file = Path(__file__).with_name("presets.yaml")
    root = Document(file.name, file.read_bytes(), lambda _: None).root
    return {name: PolicySection.model_validate(policy) for name, policy in root.items()}


def _stack(policies: Mapping[str, PolicySection], home: KeyPath, top: Layer) -> list[Layer]:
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


def _merge_all(stacks: list[list[Layer]]) -> Iterator[PolicySection]:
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


@dataclass(slots=True)
class Config:
    """A checked file, with routes in place of each `use`, and where each part is written."""

    file: FileSection
    document: Document
    sources: dict[KeyPath, FileSection]  # this file and those that it uses, as written, by place
    moved: dict[KeyPath, tuple[Document, KeyPath]]  # where the first steps of a path lead
    layers: list[list[Layer]] = field(default_factory=list)  # of each route's policy
    policies: list[PolicySection] = field(default_factory=list)  # those layers, merged
    entries: dict[int, RouteSection] = field(default_factory=dict)  # each used route's `use`

    def locate(self, path: KeyPath) -> tuple[Document, KeyPath]:
        """The document that has a key of `file`, and the key's path in there."""
        for length in (3, 2):
            if path[:length] in self.moved:
                document, start = self.moved[path[:length]]
                return document, (*start, *path[length:])
        return self.document, path

    def entry_of(self, index: int) -> KeyPath:
        """What stands for a route in the main file."""
        return ("routes", index, "entry") if index in self.entries else ("routes", index)

    def problem(self, path: KeyPath, message: str) -> Problem:
        document, there = self.locate(path)
        return document.problem(there, message)

    def refuse(self, path: KeyPath, message: str) -> NoReturn:
        raise ConfigError([self.problem(path, message)])

    def line(self, path: KeyPath) -> str:
        """In words, with the file's name unless it is the main one."""
        place = self.problem(path, "")
        return f"line {place.line}" + f" of {place.source}" * (place.source != self.document.source)

    def written(self, path: KeyPath) -> Any:
        """What stands at a path, or the short form that stands for all below it."""
        document, path = self.locate(path)
        value, found, _ = document.find(path)
        if found == len(path) or (path[found] == "upstream" and not isinstance(value, dict)):
            return value
        return value if isinstance(value, str) and path[found] in (0, "url") else None


def combine(file: FileSection, document: Document, load: Callable[[Path], Config]) -> Config:
    """Raises ConfigError."""
    home = ("files", document.source)
    config = Config(file, document, {home: file}, {home: (document, ())})
    combiner = _Combiner(config)
    for position, route in enumerate(file.routes):
        path = ("routes", position)
        top = Layer(None, (*home, *path, "policy"), route.policy)
        layers = _stack(file.policies, home, top)
        if isinstance(route, UseSection):
            combiner.use(route, path, layers, load(route.use))
        else:
            combiner.add(route, layers, document, path)
    routes, upstreams = tuple(combiner.routes.values()), combiner.upstreams
    config.file = file.model_copy(update={"routes": routes, "upstreams": upstreams})
    config.policies += _merge_all(config.layers)
    choices = (choice for route in routes for choice in route.upstreams)
    if sum(len(upstreams[it].urls if isinstance(it, str) else it) for it in choices) > MOST_URLS:
        config.refuse(("routes",), f"they have over {MOST_URLS:,} URLs between them; use fewer")
    if sum({id(it): len(it.retry.rules) for it in config.policies}.values()) > MOST_RULES:
        config.refuse(("routes",), f"their policies have over {MOST_RULES:,} rules; share more")
    return config


class _Combiner:
    """Gathers routes and upstreams. A route's place in the result is no longer that in its file."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.routes: dict[str, RouteSection] = {}
        self.upstreams = dict(config.file.upstreams)

    def add(self, route: RouteSection, layers: list[Layer], home: Document, at: KeyPath) -> None:
        config, path = self.config, ("routes", len(self.routes))
        config.moved[path] = home, at
        if route.name in self.routes:
            self._clash("a route here is named as an earlier one is")
        if len(self.routes) == MOST_ROUTES:
            config.refuse(
                path, f"with all that is used, there are over {MOST_ROUTES:,} routes; use fewer"
            )
        self.routes[route.name] = route
        config.layers.append(layers)

    def use(self, entry: UseSection, at: KeyPath, over: list[Layer], used: Config) -> None:
        main, moved = self.config.document, self.config.moved
        self.config.sources |= used.sources
        moved |= {home: used.moved[home] for home in used.sources}
        prefix = f"{entry.name}-" if entry.name else ""
        # The main file's `default` is laid over the used policy only if the entry names it.
        is_named = entry.given("policy") and entry.policy.extends == DEFAULT
        over = [each for each in over[1:] if is_named or each.name != DEFAULT]
        replacing = entry.model_fields_set - _COMBINED
        if entry.listen and any(route.listen for route in used.file.routes):
            message = "the used file keeps its routes apart with listeners of its own; remove this"
            raise ConfigError([main.problem((*at, "listen"), message)])
        for position, route in enumerate(used.file.routes):
            path = ("routes", index := len(self.routes))
            self.config.entries[index] = entry
            moved[*path, "entry"] = main, at
            moved |= {
                (*path, key): (main, (*at, key)) for key in (*replacing, *entry.given("name"))
            }
            changes: dict[str, Any] = {"name": prefix + route.name}
            if route.fallback and isinstance(name := route.fallback.upstream, str):
                other = {"upstream": self._adopt(name, entry, used)}
                changes["fallback"] = route.fallback.model_copy(update=other)
            changes |= {name: getattr(entry, name) for name in replacing}
            if isinstance(route.upstream, str) and isinstance(entry.upstream, tuple):
                changes["upstream"] = name = self._adopt(route.upstream, entry, used)
                if entry.upstream:  # other URLs for the same service, so its settings stay
                    self.upstreams[name] = self.upstreams[name].at(entry.upstream)
                    moved["upstreams", name, "urls"] = main, (*at, "upstream")
            elif entry.upstream:
                changes["upstream"] = entry.upstream
                moved[*path, "upstream"] = main, (*at, "upstream")
            combined = route.behind(entry, changes)
            if isinstance(route.upstream, str) and isinstance(entry.upstream, str):
                combined = self._still_removing(combined, used.file.upstreams[route.upstream])
            self.add(combined, used.layers[position] + over, used.document, ("routes", position))

    def _still_removing(self, route: RouteSection, replaced: UpstreamSection) -> RouteSection:
        """What a replaced upstream was not to get, its successor gets only if it sets that."""
        edits, successor = route.request_headers, self.upstreams[str(route.upstream)]
        given = {name.lower() for name in (*successor.request_headers.set, *edits.remove)}
        more = (name for name in replaced.request_headers.remove if name.lower() not in given)
        edits = edits.model_copy(update={"remove": (*edits.remove, *more)})
        return route.model_copy(update={"request_headers": edits})

    def _adopt(self, name: str, entry: UseSection, used: Config) -> str:
        """Take over an upstream of a used file. Returns its name here."""
        first = entry.name or entry.use.stem
        ours, place = f"{first}/{name}", (used.document, ("upstreams", name))
        self.upstreams.setdefault(ours, used.file.upstreams[name])
        is_ours = self.config.moved.setdefault(("upstreams", ours), place) == place
        if not is_ours or ours in self.config.file.upstreams:
            self._clash(f"another upstream is also called {ours}")
        return ours

    def _clash(self, what: str) -> NoReturn:
        entry = self.config.entry_of(len(self.routes))
        self.config.refuse(entry, f"{what}; give this entry its own name")
