"""Usage as the Python API hands it out."""

import importlib.util
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from joulemesh.api import calling
from joulemesh_collector.model import usage as model
from joulemesh_collector.render.documents import document
from joulemesh_proto.errors import JoulemeshError

if TYPE_CHECKING:
    import pandas


class Usage(model.Usage, kw_only=True):
    """Field for field as in the JSON."""

    def frame(self) -> "pandas.DataFrame":
        """With the rows and columns of `joulemesh usage --csv`."""
        if importlib.util.find_spec("pandas") is None:
            raise JoulemeshError("a frame needs pandas; run `pip install 'joulemesh[pandas]'`")
        import pandas

        from joulemesh_collector.render.usage import columns, records

        frame = pandas.DataFrame(rows := records(self), columns=None if rows else columns(self))
        for edge in ("start", "end"):
            frame[edge] = pandas.to_datetime(frame[edge], utc=True)
        return frame

    def __str__(self) -> str:
        return document(self, "text")


def usage(
    *runs: str,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    month: str | None = None,
    by: str | Sequence[str] = (),
    every: str | None = None,
    where: Mapping[str, object] | None = None,
    spread: bool = False,
    **options: object,
) -> Usage:
    """Who used the energy of a window. Keywords are `joulemesh usage`'s options."""
    words = calling.words(start=start, end=end, month=month, by=by, every=every, where=where)
    words += [*calling.words(**options), *["--spread"] * spread, "--", *runs]
    return msgspec.json.decode(calling.answer({"do": "usage", "words": words}), type=Usage)
