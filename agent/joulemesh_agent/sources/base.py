"""What every source is: settings, one method that reads, and two ways to fail."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from joulemesh_proto import gpu_lists, settings
from joulemesh_proto.channels import WORK, Channel, Role
from joulemesh_proto.errors import InputError

Sample = Mapping[Channel, float | None]
"""One read: SI values by channel. None is "no reading", which is never 0."""

Seconds = Annotated[float, msgspec.Meta(ge=0.01, le=86_400)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
Roles = dict[Name, Role]
"""The type of the key `roles`: for the devices whose role is not the source's own."""

# Beyond these lie the zeros and all-ones values that mean "unknown", and limits in a wrong unit.
_LEAST_LIMIT_W, _MOST_LIMIT_W = 5.0, 2e6


class Timed(NamedTuple):
    """A sample that came at a moment of the sensor's choosing."""

    monotonic_ns: int
    sample: Sample


class SourceError(Exception):
    """A read failed. The message says what was seen and, where it can, what to do.

    Like `Source.problem` it is published, so what another program said goes through `log_only`.
    """


class AbsentError(SourceError):
    """There is nothing of this kind here, which is no fault."""


class UnreadableError(SourceError):
    """The hardware is here and cannot be read, which is a fault even of an optional source."""


class SourceConfig(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The keys that every `[[source]]` has."""

    type: str = ""
    name: Name | None = None
    """Tells apart two sources of one type on one device."""
    interval_s: Seconds = 1.0
    timeout_s: Seconds = 5.0
    """A read that takes longer is dropped, since nobody could say when it was taken."""
    device: Name | None = None
    role: Role = "node"
    accuracy: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    optional: bool = False
    """A machine that has no such hardware is no fault, so that unlike ones can share a file."""


def limit_label(watts: float | None) -> tuple[tuple[str, str], ...]:
    """For a power channel whose hardware states the most that it can draw or show."""
    return (("limit_w", f"{watts:g}"),) if watts and _LEAST_LIMIT_W <= watts < _MOST_LIMIT_W else ()


ConfigT = TypeVar("ConfigT", bound=SourceConfig)


class Source(ABC, Generic[ConfigT]):
    """Reads one kind of sensor. `read` and `close` are called from one thread.

    The constructor checks settings and secrets (raising `InputError`) and touches no hardware.
    `read` opens what it needs, and opens it again after a failure.
    """

    Config: ClassVar[type[SourceConfig]]
    simulated: ClassVar[bool] = False

    def __init__(self, config: ConfigT, node: str) -> None:
        self.config = config
        self.device = config.device or node
        self.name = config.name or config.type
        self.identity = f"{self.name} of {self.device}"
        """Unique among an agent's sources, and the same after a restart."""
        self.devices: Mapping[str, Role] = {self.device: config.role}
        """Those that it reads. Other threads go through it, so it is replaced and never changed."""
        self.promised: Sequence[Channel] = ()
        """Channels known from the settings alone, so that a feed that never answers is missed."""
        self.gpus = ""
        """Those that do the work which it counts, with commas between. Empty: any of its device."""
        self.problem = ""
        """Set by `read` while a part of the source fails, such as one GPU of eight."""
        self.timed: Sequence[Timed] = ()
        """Set by `read` where readings come unasked: all since the last read, the oldest first.

        They are recorded instead of what `read` returns, and have the same channels.
        """

    def as_stated(self, channel: Channel) -> Channel:
        """One of its channels, with what the settings say about all of them."""
        if self.config.accuracy:
            channel = msgspec.structs.replace(channel, accuracy=self.config.accuracy)
        if self.gpus and channel.quantity == WORK:
            labels = (*channel.labels, (gpu_lists.GPUS, self.gpus))
            channel = msgspec.structs.replace(channel, labels=labels)
        return channel

    @abstractmethod
    def read(self, *, edge: bool) -> Sample:
        """Read every channel once, or raise `SourceError`.

        Return the same channels in the same order for as long as the hardware is the same.
        `edge` is true when a run begins or ends: read even what is too dear for every tick.
        """

    def close(self) -> None:
        """Let go of sessions and handles. Never raises."""

    def _promise(self, channels: Sequence[Channel], roles: Roles) -> None:
        """For a source whose settings name all of its devices."""
        self.promised = channels
        self.devices = {c.device: roles.get(c.device, self.config.role) for c in channels}
        if strangers := sorted(roles.keys() - self.devices.keys()):
            hint = settings.suggest(strangers[0], [*self.devices])
            raise InputError(f"roles: {strangers[0]!r} is not among its devices; {hint}")
