"""The errors that reach a user as one line instead of a traceback."""


class JoulemeshError(Exception):
    """Something failed for a reason that the message names. Commands exit with 1."""


class InputError(JoulemeshError):
    """An argument, a setting or a file is wrong. Commands exit with 2."""


def cause(error: Exception) -> str:
    """For a message. The words of an error that was not foreseen may not say what it is."""
    return str(error) if isinstance(error, JoulemeshError) else f"{type(error).__name__}: {error}"
