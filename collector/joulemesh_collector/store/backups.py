"""Backs up the embedded store, and puts a backup in its place."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from joulemesh_collector.store import ownership
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.sqlite import database
from joulemesh_proto import durable
from joulemesh_proto.errors import InputError

_SUFFIXES = ("", "-wal", "-shm", "-journal")
_WAIT_S = 2.0


def existing_store(folder: Path) -> Path:
    path = folder / database.FILE_NAME
    if not os.path.isfile(path):
        raise InputError(f"there is no store in {folder}; name its folder with --data-dir")
    return path


def back_up(folder: Path, target: Path, *, force: bool = False) -> None:
    """Others may write meanwhile. The store is not changed, even if its format is older."""
    path = existing_store(folder)
    if os.path.realpath(target) in [os.path.realpath(f"{path}{end}") for end in _SUFFIXES]:
        raise InputError(f"{target} is the store itself; name another file")
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"{target} is not a plain file; name the file to write")
    if os.path.exists(target) and not _is_backup(target):
        raise InputError(f"{target} exists, and is no backup; name another file, or remove it")
    if os.path.lexists(target) and not force:
        raise InputError(f"{target} exists; name another file, or replace it with --force")
    try:
        with closing(sqlite3.connect(path, database.BUSY_TIMEOUT_S)) as db:
            _check_format(db, path)
            with _draft(db, target) as copy:
                durable.publish(copy, target)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot back up {path} to {target}: {_cause(error)}") from None


def restore(folder: Path, backup: Path, *, force: bool = False) -> Path | None:
    """Returns the folder in which the store that was there is kept, if there was one."""
    path = folder / database.FILE_NAME
    if not os.path.isfile(backup):
        raise InputError(f"there is no file {backup}; name one that `joulemesh store backup` made")
    if os.path.exists(path) and backup.samefile(path):
        raise InputError(f"{backup} is the store itself; name a backup")
    try:
        with closing(sqlite3.connect(f"{backup.resolve().as_uri()}?mode=ro", uri=True)) as db:
            _check_format(db, backup)
            _check_intact(db, str(backup))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with ownership.unserved(folder, "stop it before a restore"):
                if os.path.lexists(path) and not force:
                    raise InputError(
                        f"{folder} already has a store; --force replaces it and keeps it aside"
                    )
                with _draft(db, path) as copy:
                    database.adopt(copy)
                    ownership.hand_over(copy)
                    aside = _set_aside(path)
                    durable.publish(copy, path)
                    return aside
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot restore {backup} to {folder}: {_cause(error)}") from None


@contextmanager
def _draft(db: sqlite3.Connection, target: Path) -> Iterator[Path]:
    """A checked copy of one moment of `db` beside `target`. It is removed unless it is moved."""
    handle, name = tempfile.mkstemp(".partial", f".{target.name}.", target.parent)
    os.close(handle)
    try:
        # One read transaction. SQLite's backup API starts again whenever somebody writes.
        db.execute("VACUUM INTO ?", (os.path.abspath(name),))
        with closing(sqlite3.connect(name)) as copy:
            _check_intact(copy, f"the copy for {target}")
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def _check_intact(db: sqlite3.Connection, name: str) -> None:
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise StoreError(f"{name} is damaged: {verdict.splitlines()[-1]}")


def _is_backup(file: Path) -> bool:
    """An empty file passes, and a store that a collector serves does not."""
    if file.name == database.FILE_NAME and ownership.is_served(file.parent):
        return False
    try:
        with closing(sqlite3.connect(f"{file.resolve().as_uri()}?immutable=1", uri=True)) as db:
            return bool(database.format_of(db, file)) or not file.stat().st_size
    except (OSError, sqlite3.Error, StoreError):
        return False


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if not database.format_of(db, path):
        raise StoreError(f"{path} is empty, and holds no store")


def _set_aside(path: Path) -> Path | None:
    """A log that stayed behind would be replayed into the restored file."""
    if path.exists():
        _check_unused(path)
    files = [file for end in _SUFFIXES if os.path.lexists(file := Path(f"{path}{end}"))]
    if not files:
        return None
    prefix = time.strftime("replaced-%Y%m%dT%H%M%SZ-", time.gmtime())
    aside = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    for file in files:
        file.rename(aside / file.name)
    durable.sync(aside)
    return aside


def _check_unused(path: Path) -> None:
    """Embedded runs hold no lock of ours, but SQLite knows of them. A damaged store passes."""
    try:
        with closing(sqlite3.connect(path, _WAIT_S, isolation_level=None)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise StoreError(
                f"another command is using {path}; restore when it has ended"
            ) from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
