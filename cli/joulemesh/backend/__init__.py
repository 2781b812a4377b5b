"""Where runs are kept: with a collector, or in the embedded store. Commands need not know which."""

import os
import shlex
from contextlib import AbstractContextManager, closing
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from joulemesh_proto import collectors
from joulemesh_proto.credentials import NO_CREDENTIALS, Credentials
from joulemesh_proto.errors import InputError

if TYPE_CHECKING:
    from joulemesh.backend.local import LocalBackend
    from joulemesh.backend.remote import RemoteBackend
    from joulemesh_collector.store.location import Location

CREDENTIAL_OPTIONS = {
    "--credentials": "Your folder from `joulemesh keys`, which stands for the next four.",
    "--ca-file": "The CA of the collector's certificate; turns TLS on.",
    "--cert-file": "A client certificate, for mutual TLS.",
    "--key-file": "Its key, if that is not in the same file.",
    "--token-file": "Holds a bearer token.",
}
"""In the order of the fields of `Credentials`."""

Backend: TypeAlias = "LocalBackend | RemoteBackend"
"""Named and not imported, since one needs NumPy and the other gRPC."""


@dataclass(frozen=True)
class Place:
    collector: str | None = None
    data_dir: Path | None = None
    credentials: Credentials = NO_CREDENTIALS
    store: str | None = None
    """The URL of a store in ClickHouse, in place of the folder."""

    def __post_init__(self) -> None:
        if self.collector:
            collectors.split(self.collector)

    @property
    def folder(self) -> Path:
        if self.data_dir is not None:
            return self.data_dir
        import platformdirs

        return platformdirs.user_data_path("joulemesh")

    @property
    def location(self) -> "Location":
        from joulemesh_collector.store.location import servers_at

        return servers_at(self.store) if self.store else self.folder

    @property
    def exists(self) -> bool:
        return bool(self.collector or self.store) or os.path.exists(self.folder)

    def option(self) -> str:
        """What another command needs to find this place, with a space before it."""
        if self.collector:
            named = zip(CREDENTIAL_OPTIONS, astuple(self.credentials), strict=True)
            files = "".join(f" {option} {shlex.quote(file)}" for option, file in named if file)
            return f" --collector {shlex.quote(self.collector)}{files}"
        if self.store:
            return f" --store {shlex.quote(self.store)}"
        return f" --data-dir {shlex.quote(str(self.data_dir))}" if self.data_dir else ""

    def connect(self) -> "closing[RemoteBackend]":
        from joulemesh.backend.remote import RemoteBackend

        return closing(RemoteBackend(self.collector or "", self.credentials))

    def open(self, *, existing: bool = False) -> AbstractContextManager[Backend]:
        """`existing` is for commands about stored runs, which must not make a mistyped folder."""
        if self.collector:
            return self.connect()
        if existing and not self.exists:
            raise InputError(
                f"there are no runs in {self.folder}, which does not exist; name their place with"
                " --collector or --data-dir, or make one with `joulemesh run -- COMMAND`"
            )
        from joulemesh.backend.local import LocalBackend

        return closing(LocalBackend(self.location))
