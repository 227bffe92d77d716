"""Errors that are reported to the user. Each message is one line that says what to do about it."""


class StartupError(RuntimeError):
    """Baton cannot start with the settings, the model or the machine that it was given."""


class EngineLost(StartupError):
    """A GPU or a worker has failed, so no further step can run. A node exits, and is started again."""


class StepInterrupted(RuntimeError):
    """A step was lost through no fault of its own, so it should simply be run again."""


class RequestError(ValueError):
    """A request is rejected. `param` names the field at fault, and `status` is the HTTP status."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = 1  # A 429 or a 503 sends these seconds in its Retry-After header.
        self.model_id = ""  # A router sets this once it knows which of its models the request is for.


def brief(value: object, limit: int = 60) -> str:
    """Quotes a value for an error message, truncated to `limit` characters."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or the error's type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
