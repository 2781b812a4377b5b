"""Looks at the signals that `joulemesh run` keeps blocked for its command's sake."""

import signal

from joulemesh import polling

ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_POLL_S = 0.1


def take_pending(among: set[signal.Signals]) -> int | None:
    """The first of these that has come, unless this process ignores it."""
    for number in signal.sigpending() & among:
        signal.sigwait({number})
        if signal.getsignal(number) != signal.SIG_IGN:
            return int(number)
    return None


def wait(seconds: float) -> int | None:
    """Returns the signal that cut it short, if any. macOS has no `sigtimedwait`."""
    return polling.until(lambda: take_pending(ENDING), seconds, _POLL_S)
