"""A JMESPath expression from the file, to be asked about bodies."""

from dataclasses import dataclass
from typing import Any

from retry_proxy.http.content import NOT_JSON, Content


@dataclass(unsafe_hash=True)
class Expression:
    """Searches a body's JSON. Raises ValueError if the text is no expression."""

    text: str

    def __post_init__(self) -> None:
        from retry_proxy.retry.interpreter import Interpreter  # only for a file that needs it

        self.interpreter = Interpreter(self.text)

    def search(self, content: Content) -> Any:
        return None if content.json is NOT_JSON else self.interpreter.search(content.json)

    def holds(self, content: Content) -> bool:
        """By JMESPath's idea of truth, in which 0 is true."""
        found = self.search(content)
        return found is not False and found not in (None, "", [], {})

    def text_in(self, content: Content) -> str | None:
        """What a search finds, written out."""
        try:
            return None if (found := self.search(content)) is None else str(found)
        except RecursionError:
            return None
