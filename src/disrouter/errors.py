"""Failures that a user can fix. The command line prints them without a traceback."""


class DisrouterError(Exception):
    """A failure whose message names the cause and the fix."""


class InputError(DisrouterError, ValueError):
    """A setting, file or argument is wrong."""


class NotFiniteError(DisrouterError):
    """A model gave NaN or infinity."""


class StoreError(DisrouterError):
    """The store cannot be read or written."""


class ServerError(DisrouterError):
    """A model server or the tracking server failed."""


class NoLogprobsError(ServerError):
    """A server's replies come without the log-probabilities that were asked for."""


class UnreadableVerdictError(ServerError):
    """A served model does not reply in a way that gives a verdict."""


class MemberError(ServerError):
    """A served member failed a live call. The message is for the operator, and has its address."""

    def __init__(self, message: str, member: str, was_worked_on: bool = False) -> None:
        super().__init__(message)
        self.member = member
        self.was_worked_on = was_worked_on


class BusyError(ServerError):
    """A live request met a full queue, a rate limit or a spent budget. It may succeed later."""

    def __init__(self, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class AbandonedError(Exception):
    """No one is waiting for the answer any more."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:200].rstrip(".")
