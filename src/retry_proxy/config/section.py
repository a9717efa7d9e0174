"""What the file's schema is built from: types of value, sections, and short ways to write them.

The loader sees every scalar as text, and a type's parser alone says how it is spelt. Each type
names itself in pydantic's metadata, from which schema.json is derived.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from retry_proxy.config import units
from retry_proxy.config.document import BLANK, Quoted
from retry_proxy.config.problems import suggest

T = TypeVar("T")


class Public(str):
    """A dumped number or choice, which is no secret even if it came from a variable."""


@dataclass(frozen=True, slots=True, eq=False)
class ValueType:
    """A type of value, declared once for the loader, the JSON Schema, the manual and `explain`."""

    name: str  # in the manual
    parse: Callable[[str], Any] = str  # `str` leaves it to the rest of the annotation
    show: Callable[[Any], str] = str  # how `model_dump` writes a value, for `explain`
    words: tuple[str, ...] = ()  # what an editor offers
    only_words: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        if (parse := self.parse) is str:
            schema = handler(source)
        else:
            schema = core_schema.no_info_plain_validator_function(lambda value: parse(text(value)))
        show = core_schema.plain_serializer_function_ser_schema(self._dump)
        return {**schema, "serialization": show, "metadata": {"declared_by": self}}

    def or_word(self, word: Literal["off", "auto"]) -> "ValueType":
        """The same type or a word. `off` is read as None, and `auto` stays that word."""
        meaning = None if word == "off" else word

        def parse(value: str) -> Any:
            if value == "0" and word == "off":
                raise ValueError("0 is ambiguous here; for no limit, write off")
            return meaning if _word(value) == word else self.parse(value)

        def show(value: Any) -> str:
            return word if value == meaning else self.show(value)

        name = f"{self.name.replace(' or ', ', ')} or {word}"
        return ValueType(name, parse, show, (*self.words, word))

    def _dump(self, value: Any) -> str:
        is_public = isinstance(value, int | float | range | None) or value in self.words
        return Public(self.show(value)) if is_public else self.show(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        found = {dict: "a mapping", list: "a list"}
        kind = next((name for cls, name in found.items() if isinstance(value, cls)), "nothing")
        raise ValueError(f"expected one value here, but found {kind}; quote it if it is text")
    return value.strip()


def verbatim(value: Any) -> str:
    """For text that is searched for, where a space inside quotes counts."""
    return str(value) if type(getattr(value, "written", value)) is Quoted else text(value)


def whole(least: int, most: int) -> ValueType:
    return ValueType(f"{least} to {most}", partial(units.integer, least=least, most=most))


def _word(value: str) -> str:
    return "off" if value.lower() in units.NO else value.lower().replace("-", "_")


def one_of(*choices: str, name: str = "") -> ValueType:
    """In any letter case, and with `-` for `_`."""

    def parse(value: str) -> str:
        word = _word(value)
        if word not in choices:
            raise ValueError(f"this is not a known choice; {suggest(value, choices)}")
        return choices[choices.index(word)]  # which may be an enum's member

    name = name or " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
    return ValueType(name, parse, words=choices, only_words=True)


def _one_of_literal(literal: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    return handler.generate_schema(Annotated[literal, one_of(*get_args(literal))])


# Used as `Choice[Literal["json", "text"]]`.
Choice = Annotated[T, GetPydanticSchema(_one_of_literal)]


def as_key(field: str) -> str:
    """A key that is a keyword of Python has a field that ends in `_`."""
    return field.removesuffix("_")


class Section(BaseModel):
    """A mapping in the file."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        defer_build=True,
        alias_generator=as_key,
        serialize_by_alias=True,
    )

    # Keys that narrow what is matched. One that is left empty would match everything.
    conditions: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, data: Any) -> Any:
        """`null` is absent. So is a blank mapping of settings, as when all are commented out."""
        if not isinstance(data, dict):
            return data
        given = dict(data)
        for name, field in cls.model_fields.items():
            value, is_condition = data.get(as_key(name)), name in cls.conditions
            if value is None or (value is BLANK and field.default == {} and not is_condition):
                given.pop(as_key(name), None)
        return given

    def refuse_empty(self, *names: str) -> None:
        for name in self.given(*names):
            if not getattr(self, name):
                raise ValueError(f"{name} is empty; list what should match, or remove it for any")

    def given(self, *names: str) -> list[str]:
        """Those of the keys that the file spells out."""
        return [name for name in names if name in self.model_fields_set]


def key(default: Any, description: str) -> Any:
    """A key with its default, written as in the file; `...` if it is required."""
    return Field(default, description=description)


@dataclass(frozen=True, slots=True, eq=False)
class Shorthand:
    """A short way to write a list or a section."""

    expand: Callable[[Any], Any]  # gives the long form, before that is validated
    name: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = core_schema.no_info_before_validator_function(self.expand, handler(source))
        return {**schema, "metadata": {"declared_by": self}}


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split(value: Any) -> Any:
    items = value.split(",") if isinstance(value, str) else listed(value)
    word = str(items[0]).strip().lower() if len(items) == 1 else ""
    if word in units.YES:
        raise ValueError("this is a list; name its items, or write [] for none")
    return [] if word in (*units.NO, "none") else items


def _switch(value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    return {} if word in units.YES else None if word in units.NO else value


def only(key: str) -> Shorthand:
    """For a section that may be written as the value of its main key."""
    return Shorthand(lambda value: value if isinstance(value, dict) else {key: value}, key)


def not_by_name(*required: str) -> BeforeValidator:
    """For a list of sections, where one mapping may stand for a list of one."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and value and value.keys().isdisjoint(required):
            suggestion = f'start each item with "- {required[0]}:"'
            raise ValueError(f"expected a list, not a mapping of names; {suggestion}")
        return value

    return BeforeValidator(check)


ON_OR_OFF, OFF = Shorthand(_switch, "on or off"), Shorthand(_switch, "off")

Many = Annotated[tuple[T, ...], Shorthand(listed, "list")]
Words = Annotated[tuple[T, ...], Shorthand(_split, "words")]
Switch = Annotated[T | None, ON_OR_OFF]
# For a section that cannot be empty. `on` is read as `{}`, so that the section says what it lacks.
OffOr = Annotated[T | None, OFF]
