"""The system description: what no sensor tells."""

import graphlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from joulemesh_collector.model.calibration import SCHEMA, Comparison, Fit
from joulemesh_collector.model.factors import RANGES, FactorFile, Key, NamedFile
from joulemesh_proto import limits, nodeset, settings
from joulemesh_proto.channels import BOUNDARIES, Role
from joulemesh_proto.errors import InputError

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
NodeSet = str | tuple[str, ...]
Watts = Annotated[float, msgspec.Meta(gt=0, le=1e10)]

_FACTORS = ("pue", "wue", "currency", *RANGES)
_HOUR_NS = 3600 * 10**9
_AHEAD_NS = 7 * 24 * _HOUR_NS


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """What `joulemesh calibrate` found about one kind of meter."""

    accuracy: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    """Of its readings as they are."""
    meter: str | None = None
    """The meter that was compared; None for a file, which may stand for any."""
    fit: Fit | None = None


class DeviceSpec(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """What is stated about a device, or about each of a set of devices."""

    name: str
    role: Role | None = None
    boundary: str | None = None
    """What a power file that does not say so encloses."""
    conversion_eff: Fraction | None = None
    accuracy: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    calibration: Calibration | None = None
    declared_w: Watts | None = None
    share: Fraction | None = None
    ssds: Annotated[int, msgspec.Meta(ge=1)] | None = None
    provisioned_w: Watts | None = None
    contains: NodeSet | None = None
    """The devices whose power passes through this one's meter, as a rack's trays do."""
    serves: NodeSet | None = None
    """The nodes that it is there for. Runs on none of them do not use it."""
    facility: bool | None = None
    """Its meter has all that the site draws for what it contains, with cooling and losses."""

    def __post_init__(self) -> None:
        if self.boundary is not None and self.boundary not in BOUNDARIES:
            hint = settings.suggest(self.boundary, list(BOUNDARIES))
            raise ValueError(f"unknown boundary {self.boundary!r}; {hint}")


class System(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """Where entries name the same device, a later one overrides an earlier one, key by key."""

    pue: Annotated[float, msgspec.Meta(ge=1, le=10)] | None = None
    ssds: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The run's SSDs in all, instead of the sum of its devices'."""
    price_per_kwh: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)] | FactorFile | None = None
    currency: Annotated[str, msgspec.Meta(min_length=1, max_length=16)] | None = None
    carbon_g_per_kwh: Annotated[float, msgspec.Meta(ge=0, le=1e4)] | FactorFile | None = None
    wue: Annotated[float, msgspec.Meta(ge=0, le=1e3)] | None = None
    """Litres of water for each kWh of IT energy."""
    device: tuple[DeviceSpec, ...] = ()

    def factor_files(self) -> dict[Key, FactorFile]:
        return {key: each for key in RANGES if isinstance(each := getattr(self, key), FactorFile)}

    def with_factors(self, factors: Mapping[Key, FactorFile | float]) -> "System":
        return msgspec.structs.replace(self, **{str(key): each for key, each in factors.items()})

    def without_factors(self) -> "System":
        """What bears on a run's energy."""
        return msgspec.structs.replace(self, **dict.fromkeys(_FACTORS))

    def for_run(self, start_ns: int, end_ns: int | None = None) -> "System":
        """With only those values of its files that a run between these Unix times may need."""
        until_ns = start_ns + _AHEAD_NS if end_ns is None else end_ns
        near = start_ns - _HOUR_NS, until_ns + _HOUR_NS
        return self.with_factors(
            {k: each.between(*near) for k, each in self.factor_files().items()}
        )

    def size(self) -> int:
        """How many names its node sets stand for at most, found without expanding them."""
        return sum(
            nodeset.count(entry.name) * (1 + _count(entry.contains)) + _count(entry.serves)
            for entry in self.device
        )

    def by_name(self) -> dict[str, DeviceSpec]:
        """One entry for each single device."""
        specs: dict[str, DeviceSpec] = {}
        for entry in self.device:
            keys = stated_keys(entry)
            for name in nodeset.expand(entry.name):
                earlier = specs.get(name, entry)
                specs[name] = msgspec.structs.replace(earlier, **keys | {"name": name})
        return specs

    def contents(self) -> dict[str, list[str]]:
        """What lies directly in each device that contains any."""
        inside = {name: names(s.contains) for name, s in self.by_name().items() if s.contains}
        holders: dict[str, str] = {}
        for outer, members in inside.items():
            for member in members:
                if holders.setdefault(member, outer) != outer:
                    raise InputError(f"both {holders[member]} and {outer} contain {member}")
        try:
            order = list(graphlib.TopologicalSorter(inside).static_order())
        except graphlib.CycleError as error:
            raise InputError(f"{error.args[1][0]} contains itself") from None
        depths: dict[str, int] = {}
        for outer in filter(inside.__contains__, order):
            depths[outer] = 1 + max(depths.get(member, 0) for member in inside[outer])
            if depths[outer] > limits.NESTING:
                raise InputError(f"{outer} contains devices more than {limits.NESTING} levels deep")
        return inside

    def overlaid(self, other: "System") -> "System":
        """This description, with whatever `other` states laid over it."""
        devices = {"device": self.device + other.device}
        return msgspec.structs.replace(self, **stated_keys(other) | devices)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def names(nodes: NodeSet) -> list[str]:
    return nodeset.expand(nodes if isinstance(nodes, str) else ",".join(nodes))


def _count(nodes: NodeSet | None) -> int:
    return nodeset.count(nodes if isinstance(nodes, str) else ",".join(nodes)) if nodes else 0


def stated_keys(entry: msgspec.Struct) -> dict[str, object]:
    fields = msgspec.structs.asdict(entry)
    return {key: value for key, value in fields.items() if value is not None}


def load_system(path: Path) -> System:
    """The files of its factors are only named; `pipeline.factors` reads them."""
    table = settings.read_toml(path)
    for key in RANGES:
        if isinstance(stated := table.get(key), str | dict):
            table[key] = _factor_file(stated, path.parent, f"{path}: {key}")
    if isinstance(entries := table.get("device"), list):
        for number, entry in enumerate(entries, 1):
            where = f"{path}: [[device]] {number}"
            if isinstance(entry, dict) and "calibration" in entry:
                cited = _cited(entry["calibration"], path.parent, f"{where}: calibration")
                entry["calibration"] = msgspec.to_builtins(cited)
            settings.convert(entry, DeviceSpec, where)
    return _checked(table, str(path))


def _factor_file(stated: str | dict[str, object], folder: Path, where: str) -> object:
    named = settings.convert(
        {"file": stated} if isinstance(stated, str) else stated, NamedFile, where
    )
    if "\0" in named.file or not named.file.strip("-+0123456789., "):
        raise InputError(f"{where}: {named.file!r} is no file; write a number without quotes")
    file = (folder / named.file).absolute()
    return msgspec.to_builtins(msgspec.structs.replace(named, file=str(file)))


def _cited(name: object, folder: Path, where: str) -> Calibration:
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"{where}: name a file that `joulemesh calibrate --json` wrote")
    file = folder / name
    try:
        result = msgspec.json.decode(settings.read_small(file), type=Comparison)
    except OSError as error:
        raise InputError(f"{where}: cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        result = None
    if result is None or result.schema != SCHEMA:
        raise InputError(f"{where}: {file} is no result of `joulemesh calibrate --json`")
    accuracy = None if result.verdict == "unknown" else result.accuracy
    if accuracy is None and result.fit:
        accuracy = result.fit.uncorrected_accuracy
    if accuracy is None:
        raise InputError(f"{where}: {file} is inconclusive; repeat it with enough data")
    if result.simulated:
        raise InputError(f"{where}: {file} is of simulated readings, which vouch for no meter")
    if not 0 < accuracy < 1:
        raise InputError(
            f"{where}: by {file} the meter is off by {accuracy:.0%} of its reading, so it"
            " gives no interval; use another meter"
        )
    return Calibration(accuracy=accuracy, meter=result.meter, fit=result.fit)


def system_from_json(text: str) -> System:
    try:
        table = msgspec.json.decode(text or "{}")
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"the system description is not JSON: {error}") from None
    return _checked(table, "the system description")


def _checked(table: object, where: str) -> System:
    system = settings.convert(table, System, where)
    try:
        if system.size() > limits.NAMES_PER_SYSTEM:
            raise InputError(
                f"its node sets have more than {limits.NAMES_PER_SYSTEM:,} names in all"
            )
        for key, each in system.factor_files().items():
            if not each.is_sound(key):
                raise InputError(f"the steps of {key} are damaged; leave them out")
        inside = system.contents()
        for entry in (entry for entry in system.device if entry.facility):
            if bare := set(nodeset.expand(entry.name)) - inside.keys():
                raise InputError(f"{min(bare)} is a facility meter; name what it `contains`")
        for served in {spec.serves for spec in system.device if spec.serves}:
            names(served)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return system
