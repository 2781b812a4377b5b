"""Reads keys and identities again whenever their files change, so that a rotation needs no restart."""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from joulemesh_proto.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Followed(Generic[T]):
    def __init__(self, what: str, files: Iterable[str | None], read: Callable[[], T]) -> None:
        self._what, self._files, self._read = what, list(filter(None, files)), read
        self._stamps = self._stat()
        self._value = read()

    def current(self) -> T:
        """A new object after each change, unless that has left the files unusable."""
        if (stamps := self._stat()) != self._stamps:
            self._stamps = stamps
            try:
                self._value = self._read()
                log.info("read the changed %s in %s", self._what, self._files[0])
            except InputError as error:
                log.error("%s; the %s from before the change still hold", error, self._what)
        return self._value

    def _stat(self) -> list[tuple[int, ...]]:
        """Empty while one is missing."""
        try:
            found = [os.stat(file) for file in self._files]
        except OSError:
            return []
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]
