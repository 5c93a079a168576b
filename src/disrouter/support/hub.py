"""Turns the Hugging Face hub's failures into brief messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from disrouter.errors import InputError, first_line


@contextmanager
def hub_errors(problem: str, fix: str) -> Iterator[None]:
    """Raises InputError for a failure of the hub or the network. Other errors pass unchanged."""
    from huggingface_hub import errors

    try:
        yield
    except (OSError, errors.HTTPError, errors.HFValidationError) as error:
        # A local error, such as a full disk, has an errno. The Xet client puts it in the text.
        has_errno = getattr(error, "errno", None) or "(os error " in str(error)
        is_from_network = isinstance(error, ConnectionError | TimeoutError | errors.HTTPError)
        if has_errno and not is_from_network:
            raise
        raise InputError(f"{problem} ({_reason(error)}). {fix}") from None


def _reason(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE and isinstance(error, OSError):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        error_code = error.response.headers.get("X-Error-Code", "")
        return f"the hub answered {status} {error_code}".strip()
    if "Bearer " in str(error):  # The client quotes a header that it cannot send.
        return "your token holds a character that cannot be sent; check HF_TOKEN"
    text = re.sub(r"(?<=://)\S*@", "", first_line(error))  # Drops an address's credentials.
    if isinstance(error, errors.HTTPError):
        return f"no answer from the hub: {text}"
    return text
