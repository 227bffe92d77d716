"""Errors that are the user's to fix. Each message is one line that says how."""


class StartupError(RuntimeError):
    """Baton cannot start as it was asked to."""


class EngineLost(StartupError):
    """A GPU or a worker has failed, so no further step can run. A node exits, and is started again."""


class RequestError(ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = 1  # seconds, for a status that says to try again


def brief(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message, however large it is."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
