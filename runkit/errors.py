"""The one exception that commands report without a traceback."""


class UserError(Exception):
    """A mistake the user can fix. Its message is one line: the file, the cause and the fix."""
