"""A user's own folder in a place that all share, where the processes of a job meet."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

_KEPT_S = 30 * 86400


def own_folder(parent: str, purpose: str) -> Path:
    path = Path(parent, f"joulemesh-{purpose}-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return path


def clear_old(folder: Path) -> None:
    for old in folder.iterdir():
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _KEPT_S:
                shutil.rmtree(old)


def is_held(lock: Path) -> bool:
    """Whether a process has an exclusive `flock` on that file."""
    try:
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
