"""What the server accepts, and how it says no."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Past any of these, a request is refused at once.

    Attributes:
        max_body: Bytes in a request, as sent and after decompression. Also the most values that its
            inputs and outputs may hold together.
        max_steps: Steps in a request, over all its rows.
        max_queue: Requests accepted and not yet answered.
        max_streams: Live streams, over all models.
        stream_idle: Seconds after which an unused stream expires.
        body_seconds: Time in which a request's body must arrive.
    """

    max_body: int = 32 * 2**20
    max_steps: int = 100_000
    max_queue: int = 1024
    max_streams: int = 10_000
    stream_idle: float = 300.0
    body_seconds: float = 30.0

    @property
    def max_held(self) -> int:
        """Bytes in the bodies of all accepted requests."""
        return 16 * self.max_body


class Refusal(Exception):
    """A request's failure, with its HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
