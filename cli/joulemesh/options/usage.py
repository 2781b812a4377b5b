"""The options that ask for usage, on the command line and in Python."""

import time
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path

from joulemesh.backend import Place
from joulemesh.options import common, parsing, selection
from joulemesh.options.declaring import choice, flag, option, path
from joulemesh_collector.model import periods
from joulemesh_collector.model.usage import Usage
from joulemesh_proto.errors import InputError
from joulemesh_proto.v1.runs_pb2 import GetUsageRequest, RunSelection


@dataclass(frozen=True)
class Question:
    chosen: RunSelection = selection.selection
    start: str | None = option("T", "From then on: ISO 8601.")
    end: str | None = option("T", "Until then; by default, now.")
    month: str | None = option("YYYY-MM", "In place of --start and --end.")
    timezone: tzinfo | None = common.timezone("The zone of days, months and times; else local.")
    by: tuple[str, ...] = option(
        "KEY[,KEY]",
        "A row for each value of a label, or for each `run` or `device`.",
        multiple=True,
    )
    every: str | None = choice(periods.EVERY, "Rows for each such period.")
    spread: bool = flag("Spread each period's unallocated energy over its rows, by their energy.")
    system: Path | None = path(
        "FILE", "Prices and devices, in TOML, over those of the collector's description."
    )
    wait: float = common.wait
    place: Place = common.stored_place

    def ask(self) -> Usage:
        """With no start, the window is the time of the selected runs."""
        start_ns, end_ns = self._window()
        request = GetUsageRequest(
            selection=self.chosen,
            by=[key.strip() for keys in self.by for key in keys.split(",")],
            spread=self.spread,
            system_json=common.make_stated(self.system, (), None).system.to_json(),
            wait_s=self.wait,
        )
        with self.place.open(existing=True) as backend:
            if start_ns is None:
                if not self.chosen.ByteSize():
                    raise InputError("say which time: --month 2026-11, --start and --end, or a RUN")
                start_ns, last_ns = periods.of_runs(selection.find(backend, self.chosen))
                end_ns = end_ns or last_ns
            if end_ns is None and start_ns >= time.time_ns():
                raise InputError("--start lies in the future; check it and its time zone")
            end_ns = end_ns or time.time_ns()
            request.edges_ns[:] = periods.edges_ns(start_ns, end_ns, self.every, self.timezone)
            return backend.usage(request)

    def _window(self) -> tuple[int | None, int | None]:
        start, end, zone = self.start, self.end, self.timezone
        if self.month is None:
            return (
                None if start is None else parsing.unix_ns(start, "--start", zone),
                None if end is None else parsing.unix_ns(end, "--end", zone),
            )
        if start is not None or end is not None:
            raise InputError("--month is the whole window; leave out --start and --end")
        return periods.month_ns(self.month, zone)
