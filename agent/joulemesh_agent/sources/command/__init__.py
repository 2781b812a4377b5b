"""Readings that a long-running program prints, each stamped when its line comes."""

import threading
import time
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from joulemesh_agent.sources.base import Name, Roles, Sample, Source, SourceConfig, SourceError
from joulemesh_agent.sources.command import lines
from joulemesh_agent.sources.command.inbox import Inbox
from joulemesh_agent.sources.command.program import MAX_LINE_BYTES
from joulemesh_agent.sources.command.supervisor import Supervisor
from joulemesh_agent.sources.declared import Declaration, Meaning, Positive, Quantity, clash
from joulemesh_agent.sources.local_log import log_only
from joulemesh_proto import gpu_lists, settings
from joulemesh_proto.channels import UNSTATED, Channel
from joulemesh_proto.errors import InputError

_ROWS_PER_INTERVAL = 100
_SHORTEST_ROW_S = 0.01
# The sampler drops a read that takes all of `timeout_s`.
_PATIENCE = 0.8
_SHORTEST_SILENCE_S = 60.0
_UNIT_KEYS = ("quantity", "unit", "scale", "window_s", "wrap", "no_reading")


class CommandConfig(SourceConfig, kw_only=True, frozen=True):
    """The keys of a `Declaration` describe a bare number, and are the defaults of `channels`."""

    command: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    channels: dict[Name, dict[str, Any]] = {}  # noqa: RUF012
    roles: Roles = {}  # noqa: RUF012
    gpus: gpu_lists.Stated = None
    quantity: Quantity | None = None
    unit: Name | None = None
    scale: Positive | None = None
    window_s: Positive | None = None
    wrap: Positive | None = None
    no_reading: tuple[float, ...] | None = None
    boundary: str = UNSTATED
    part: Name | None = None


class CommandSource(Source[CommandConfig]):
    Config = CommandConfig

    def __init__(self, config: CommandConfig, node: str) -> None:
        super().__init__(config, node)
        self.gpus = gpu_lists.of_source(config.gpus)
        if not config.command[0] or any("\0" in word for word in config.command):
            raise InputError('command must be a program and its arguments, as ["meter", "-v"]')
        declared = config.channels or {lines.BARE: {}}
        self._declared = {name: self._declare(name, keys) for name, keys in declared.items()}
        self._promise([channel for _, channel in self._declared.values()], config.roles)
        if twice := clash(self.promised):
            raise InputError(f"channels: {twice}")
        row_s = max(_SHORTEST_ROW_S, config.interval_s / _ROWS_PER_INTERVAL)
        self._inbox = Inbox(self.promised, round(row_s * 1e9))
        self._changed = threading.Condition()
        self._supervisor: Supervisor | None = None
        self._heard_ns: dict[Channel, int] = {}
        self._blank: set[Channel] = set()
        """Those whose latest value was no reading."""
        self._complaint = self._death = ""

    def read(self, *, edge: bool) -> Sample:
        """Waits for a new reading; at an edge, for one of each channel that lies after the edge."""
        config = self.config
        if self._supervisor is None:
            self._heard_ns = dict.fromkeys(self.promised, time.monotonic_ns())
            silence_s = max(_SHORTEST_SILENCE_S, 10 * config.timeout_s)
            self._supervisor = Supervisor(config.command, self, silence_s)
        with self._changed:
            self._await_readings(edge)
            self.timed = self._inbox.take()
            complaint, self._complaint = self._complaint, ""
            lacking = self._blank | self._silent()
            death = self._death
        names = [name for name, (_, channel) in self._declared.items() if channel in lacking]
        if not complaint and names and (self.timed or self._blank):
            complaint = f"no reading for {', '.join(name or 'its number' for name in names)}"
        if not complaint and not self.timed:
            complaint = (
                f"no reading within {_PATIENCE * config.timeout_s:g} s; it must flush each line, "
                "and a slow meter needs a longer timeout_s"
            )
        words = self._supervisor.last_words
        problem = death or (complaint and f"{complaint}{words}")
        if not self.timed:
            raise SourceError(problem)
        self.problem = problem
        newest: dict[Channel, float | None] = dict.fromkeys(self.promised)
        for _, sample in self.timed:
            newest |= {channel: value for channel, value in sample.items() if value is not None}
        return newest

    def close(self) -> None:
        if self._supervisor is not None:
            self._supervisor.stop()
        self._supervisor, self._death = None, ""

    def hear(self, at_ns: int, printed: list[bytes]) -> None:
        with self._changed:
            for line in printed:
                if len(line) > MAX_LINE_BYTES:
                    self._complaint = f"a line is longer than {MAX_LINE_BYTES:,} bytes"
                elif (text := line.decode(errors="replace").strip()) and not text.startswith("#"):
                    self._take_line(at_ns, text)
            self._changed.notify_all()

    def complain(self, problem: str) -> None:
        with self._changed:
            self._complaint = problem

    def mourn(self, why: str) -> None:
        with self._changed:
            # An end that no read has seen is still told once.
            self._complaint = self._complaint if why else self._death
            self._death = why
            self._inbox.forget_pace()
            self._changed.notify_all()

    def _declare(self, name: str, keys: Mapping[str, Any]) -> tuple[Meaning, Channel]:
        config, where = self.config, f"channels.{name}"
        # A channel with a unit of its own takes nothing that goes with the default unit.
        own_unit = "unit" in keys or "quantity" in keys
        inherited = "boundary", "part", *(() if own_unit else _UNIT_KEYS)
        given = {key: getattr(config, key) for key in inherited if getattr(config, key) is not None}
        given |= keys
        if not given.keys() & {"unit", "quantity"}:
            given["unit"] = "W"
        said = settings.convert(given, Declaration, where)
        try:
            meaning = Meaning(said)
        except InputError as error:
            raise InputError(f"{where}: {error}" if name else str(error)) from None
        full_name = f"{self.name}/{name}" if name else self.name
        return meaning, meaning.channel(self.name, full_name, said.device or self.device)

    def _await_readings(self, edge: bool) -> None:
        began_ns = time.monotonic_ns()
        due = set(self.promised) - self._silent() if edge else set()
        if edge:
            self._inbox.close_row()

        def done() -> bool:
            heard = all(self._heard_ns[channel] > began_ns for channel in due)
            return bool(self._death or (self._inbox and heard))

        self._changed.wait_for(done, _PATIENCE * self.config.timeout_s)

    def _silent(self) -> set[Channel]:
        limit_ns = time.monotonic_ns() - self.config.timeout_s * 1e9
        return {channel for channel, at_ns in self._heard_ns.items() if at_ns < limit_ns}

    def _take_line(self, at_ns: int, line: str) -> None:
        found = {name: value for name, value in lines.parse(line).items() if name in self._declared}
        values = {}
        for name, number in found.items():
            meaning, channel = self._declared[name]
            value = meaning.value(number) if isinstance(number, float) else None
            self._heard_ns[channel] = at_ns
            if value is None:
                self._blank.add(channel)
            else:
                self._blank.discard(channel)
                values[channel] = value
        if not found or not all(n is None or isinstance(n, float) for n in found.values()):
            wanted = "name=number or JSON with the names in channels"
            wanted = wanted if self.config.channels else "a bare number (names need channels)"
            seen = log_only(f"{self.config.command[0]} printed", line)
            self._complaint = f"a line is not {wanted} ({seen})"
        if values and not self._inbox.add(at_ns, values):
            self._complaint = "its lines come in bursts and are stamped late; flush each line"
