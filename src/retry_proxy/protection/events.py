"""What the gates, the retry loop and the layers around it report."""

from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Cause, Kind, Outcome
from retry_proxy.protection.breaker import State


class Events:
    """Is told what happens, and changes nothing. Subclasses override what they want to hear."""

    def attempt_ended(
        self, url: str, kind: Kind, result: str, outcome: Outcome | None, took: float
    ) -> None:
        """One that was cancelled has no outcome."""

    def retrying(
        self, request: Request, attempts: int, url: str, outcome: Outcome, delay: float
    ) -> None:
        pass

    def wait_began(self, cause: Cause) -> None:
        pass

    def wait_ended(self, cause: Cause, took: float) -> None:
        pass

    def breaker_changed(self, url: str, state: State, error: str | None, address: str = "") -> None:
        """Of one of the URL's several addresses, or else of the URL as a whole."""

    def count(self, counter: str, label: str) -> None:
        """For a layer's own metric."""

    def warn(self, request: Request, event: str, **fields: str) -> None:
        """For a layer's own line in the log."""

    def crashed(self, error: Exception) -> None:
        """A bug has ended the request. A proxy logs that and goes on; anyone else should stop."""
        raise error
