"""A JMESPath expression from the file, to be asked about bodies."""

from typing import Any

from retry_proxy.http.content import NOT_JSON, Content


class Expression:
    """Searches a body's JSON. Two are equal if their texts are."""

    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        from retry_proxy.retry.interpreter import Interpreter  # only for a file that needs it

        self.text = text
        self.interpreter = Interpreter(text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def search(self, content: Content) -> Any:
        value = content.json()
        return None if value is NOT_JSON else self.interpreter.search(value)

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
