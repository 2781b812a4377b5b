"""From recordings to files that other programs read."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from joulemesh_collector.formats import bundle
from joulemesh_collector.model.export import ExportedRun
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.pipeline.export.folder import Staging, plain_name

Exporter = Callable[[Iterable[Streamed], Staging], Iterator[ExportedRun]]


def file_per_run(suffix: str, write: Callable[[Streamed, Path], None]) -> Exporter:
    def export(recordings: Iterable[Streamed], staging: Staging) -> Iterator[ExportedRun]:
        for streamed in recordings:
            run = streamed.about().run
            # Names repeat, and ids don't.
            name = f"{plain_name(run.name)}-{plain_name(run.id)}{suffix}"
            write(streamed, staging.claim(name))
            yield ExportedRun(
                id=run.id,
                name=run.name,
                simulated=streamed.simulated,
                complete=streamed.about().complete,
                files=[name],
            )

    return export


def write_bundle(streamed: Streamed, path: Path) -> None:
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        head, tail = bundle.pack(streamed, body)
        body.seek(0)
        file.write(head)
        shutil.copyfileobj(body, file)
        file.write(tail)
