"""`use`: joins the routes of recipes and other files to those of the main file.

Each file is checked by itself, so it keeps its own policies, and its problems keep their lines.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retry_proxy.config import inherit
from retry_proxy.config.document import Document
from retry_proxy.config.inherit import Layer
from retry_proxy.config.policy_schema import PolicySection
from retry_proxy.config.problems import ConfigError, KeyPath, Problem
from retry_proxy.config.schema import FileSection, RouteSection, UseSection
from retry_proxy.config.upstream_schema import entries_at

MOST_ROUTES = 20_000

# The other keys of an entry with `use` simply replace those of each route that it stands for.
_COMBINED = {"name", "match", "strip_prefix", "policy", "upstream"}


@dataclass(slots=True)
class Config:
    """A checked file, with routes in place of each `use`, and where each part is written."""

    file: FileSection
    document: Document
    sources: list[tuple[FileSection, Document]]  # as written: this file, and those that it uses
    layers: list[list[Layer]] = field(default_factory=list)  # of each route's policy
    policies: list[PolicySection] = field(default_factory=list)  # those layers, merged
    entries: dict[int, RouteSection] = field(default_factory=dict)  # each used route's `use`
    moved: dict[KeyPath, tuple[Document, KeyPath]] = field(default_factory=dict)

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

    def line(self, path: KeyPath) -> str:
        """In words, with the file's name unless it is the main one."""
        place = self.problem(path, "")
        return f"line {place.line}" + f" of {place.source}" * (place.source != self.document.source)

    def written(self, path: KeyPath) -> Any:
        """What stands at a path, or the one scalar that stands for all below it."""
        document, path = self.locate(path)
        value, found, _ = document.find(path)
        is_short_form = isinstance(value, str) and path[found : found + 1] in ((0,), ("url",))
        return value if found == len(path) or is_short_form else None


def combine(file: FileSection, document: Document, load: Callable[[Path], Config]) -> Config:
    """Raises ConfigError."""
    combiner = _Combiner(Config(file, document, [(file, document)]))
    for position, route in enumerate(file.routes):
        path = ("routes", position)
        layers = inherit.layers(file.policies, Layer(None, (*path, "policy"), route.policy))
        if isinstance(route, UseSection):
            combiner.use(route, path, layers, load(route.use))
        else:
            combiner.add(route, layers, document, path)
    parts = {"routes": tuple(combiner.routes.values()), "upstreams": combiner.upstreams}
    combiner.config.file = file.model_copy(update=parts)
    combiner.config.policies += inherit.merge_all(combiner.config.layers)
    return combiner.config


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
            message = "a route here is named as an earlier one is; give this entry its own name"
            raise ConfigError([config.problem(config.entry_of(len(self.routes)), message)])
        if len(self.routes) == MOST_ROUTES:
            message = f"with all that is used, there are over {MOST_ROUTES:,} routes; use fewer"
            raise ConfigError([config.problem(path, message)])
        self.routes[route.name] = route
        config.layers.append([_moved(layer, at, path) for layer in layers])

    def use(self, entry: UseSection, at: KeyPath, over: list[Layer], used: Config) -> None:
        main, moved = self.config.document, self.config.moved
        if all(used.document is not known for _, known in self.config.sources):
            self.config.sources += used.sources
        prefix = f"{entry.name}-" if entry.name else ""
        # The main file's `default` is laid over the used policy only if the entry names it.
        is_named = entry.given("policy") and entry.policy.extends == inherit.DEFAULT
        over = [each for each in over[1:] if is_named or each.name != inherit.DEFAULT]
        replacing = entry.model_fields_set - _COMBINED
        if entry.listen and any(route.listen for route in used.file.routes):
            message = "the used file keeps its routes apart with listeners of its own; remove this"
            raise ConfigError([main.problem((*at, "listen"), message)])
        for position, route in enumerate(used.file.routes):
            path = ("routes", index := len(self.routes))
            self.config.entries[index] = entry
            moved[*path, "entry"], moved[*path, "file"] = (main, at), (used.document, ())
            moved |= {(*path, name): (main, (*at, name)) for name in replacing}
            if entry.name:
                moved[*path, "name"] = main, (*at, "name")
            changes: dict[str, Any] = {"name": prefix + route.name}
            if route.fallback and isinstance(name := route.fallback.upstream, str):
                other = {"upstream": self._adopt(name, entry, used)}
                changes["fallback"] = route.fallback.model_copy(update=other)
            changes |= {name: getattr(entry, name) for name in replacing}
            if isinstance(route.upstream, str) and isinstance(entry.upstream, tuple):
                changes["upstream"] = name = self._adopt(route.upstream, entry, used)
                if entry.upstream:  # other URLs for the same service, so its settings stay
                    urls = entries_at(entry.upstream)
                    self.upstreams[name] = self.upstreams[name].model_copy(update={"urls": urls})
                    moved["upstreams", name, "urls"] = main, (*at, "upstream")
            elif entry.upstream:
                changes["upstream"] = entry.upstream
                moved[*path, "upstream"] = main, (*at, "upstream")
            self.add(route.behind(entry, changes), [], used.document, ("routes", position))
            self.config.layers[index] += [
                *(_moved(layer, (), (*path, "file")) for layer in used.layers[position]),
                *(_moved(layer, at, (*path, "entry")) for layer in over),
            ]

    def _adopt(self, name: str, entry: UseSection, used: Config) -> str:
        """Take over an upstream of a used file. Returns its name here."""
        first = entry.name or entry.use.stem
        ours, place = f"{first}/{name}", (used.document, ("upstreams", name))
        self.upstreams.setdefault(ours, used.file.upstreams[name])
        is_ours = self.config.moved.setdefault(("upstreams", ours), place) == place
        if not is_ours or ours in self.config.file.upstreams:
            message = f"another upstream is also called {ours}; give this entry another name"
            raise ConfigError(
                [self.config.problem(self.config.entry_of(len(self.routes)), message)]
            )
        return ours


def _moved(layer: Layer, old: KeyPath, new: KeyPath) -> Layer:
    if layer.path is None or layer.path[: len(old)] != old:
        return layer
    return Layer(layer.name, (*new, *layer.path[len(old) :]), layer.section)
