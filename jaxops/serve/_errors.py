"""Why a request gets no answer."""

from typing import Any

# For each status: the kind of error that clients are told, and when it is given.
STATUSES = {
    400: ("Empty", "The body is not JSON, or a list of inputs is empty."),
    401: ("Unauthorized", "The key is missing or wrong."),
    404: ("NotFound", "No such route, or no such model among several that fit the route."),
    405: ("MethodNotAllowed", "The route takes another method."),
    413: ("Validation", "The body is past the payload limit."),
    422: ("Validation", "A field is missing, of the wrong type or out of range."),
    424: ("Backend", "No model fits the route, a device failed, or a result is not finite."),
    429: ("Overloaded", "The queue is full."),
    500: ("Backend", "The server has a bug."),
    503: ("Unhealthy", "The models are still loading, or a device has failed."),
}


class Refusal(Exception):
    """Its message goes to the client alone, so it may quote the request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.status, self.message, self.kind = status, message, STATUSES[status][0]


class ClientGone(Exception):
    pass


def plain_error(refusal: Refusal) -> dict[str, Any]:
    return {"error": refusal.message, "error_type": refusal.kind}


def overloaded() -> Refusal:
    return Refusal(429, "The server's queue is full. Try again shortly.")


def too_many(count: int, most: int) -> Refusal:
    return Refusal(422, f"A request may have {most} inputs, but this has {count}.")
