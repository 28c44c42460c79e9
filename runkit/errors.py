"""The one exception that commands report without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake the user can fix. Its message is one line: the file, the cause and the fix."""


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Puts `where`, such as a file and line, before the message of a `UserError` from inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
