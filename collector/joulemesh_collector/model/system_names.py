"""The names in a system description that match no device: slips, and devices of other runs."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.system import DeviceSpec, System, names, stated_keys
from joulemesh_proto import nodeset
from joulemesh_proto.errors import InputError

_WORDS = re.compile(r"\d+|[^\W\d_]+")
_MOST_SLIPS, _MOST_CHARACTERS = 3, 120


def refuse_slips(system: System, devices: Collection[str]) -> None:
    if slips := _slips(system, tuple(devices)):
        raise InputError(f"the system description {slips}")


def findings(system: System, devices: Collection[str]) -> list[Finding]:
    """For a run that has been measured, and so must be reported whatever its description says."""
    if slips := _slips(system, tuple(devices)):
        message = f"The system description {slips}. `report --system` takes a corrected one."
        return [Finding("system_slip", "error", message)]
    specs = system.by_name()
    named = {*specs, *_listed(specs, "contains"), *_listed(specs, "serves")}
    if not (absent := sorted(named - {*devices, *_equipment(specs)})):
        return []
    message = f"The system description names {_few(absent)}, which the run does not have"
    # n17 beside n[01-16] is another node of the site, but n01 beside node01 may be the same.
    kinds = set(map(_letters, named))
    if strangers := [name for name in devices if _letters(name) not in kinds]:
        message += (
            f", and says nothing of {_few(strangers)}. If they are the same, name them alike."
        )
        return [Finding("system_unmatched", "warning", message)]
    return [Finding("system_unmatched", "info", f"{message}.")]


@lru_cache(maxsize=16)
def _slips(system: System, devices: tuple[str, ...]) -> str:
    """The end of a sentence about them, or nothing."""
    slips = list(_misspelt(system.by_name(), devices))
    said = [
        f"has {wrong!r} in `{key}`, which is no device here; did you mean {right!r}?"
        for key, wrong, right in slips[:_MOST_SLIPS]
    ]
    more = f" And {len(slips) - len(said):,} more." if len(slips) > len(said) else ""
    return f"{' It '.join(said)}{more} If both exist, describe both" if said else ""


def _misspelt(
    specs: dict[str, DeviceSpec], devices: tuple[str, ...]
) -> Iterator[tuple[str, str, str]]:
    """A description that says as much of the other spelling is of two devices."""
    equipment = _equipment(specs)
    others = sorted(specs.keys() - {*devices, *equipment})
    for wrong, right in (dict(_near(others, equipment)) | dict(_near(specs, devices))).items():
        if stated_keys(specs[wrong]).keys() - stated_keys(specs.get(right, DeviceSpec(name=right))):
            yield "name", wrong, right
    for key in ("contains", "serves"):
        listed = _listed(specs, key)
        for wrong, right in _near(listed, (*devices, *equipment)):
            if right not in listed:
                yield key, wrong, right


def _near(written: Collection[str], devices: Collection[str]) -> Iterator[tuple[str, str]]:
    """Names that are a device's but for case, leading zeros, separators or a domain."""
    known = set(devices)
    if not (unknown := [name for name in written if name not in known]):
        return
    whole = {_spelling(name): name for name in devices}
    hosts = {_spelling(_host(name)): name for name in devices}
    for name in unknown:
        spelling = _spelling(name)
        if right := whole.get(spelling) or hosts.get(spelling) or whole.get(_spelling(_host(name))):
            yield name, right


def _spelling(name: str) -> str:
    words = _WORDS.findall(name.casefold())
    return "".join(f"<{word.lstrip('0')}>" if word.isdecimal() else word for word in words) or name


def _host(name: str) -> str:
    """Without its domain. An address, or a name such as pdu.1, has none."""
    host, _, domain = name.partition(".")
    return host if domain[:1].isalpha() else name


def _letters(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _listed(specs: dict[str, DeviceSpec], key: str) -> dict[str, None]:
    sets = dict.fromkeys(filter(None, (getattr(spec, key) for spec in specs.values())))
    return dict.fromkeys(name for each in sets for name in names(each))


def _equipment(specs: dict[str, DeviceSpec]) -> list[str]:
    """These exist by being described, since they need no meter."""
    return [
        name for name, spec in specs.items() if spec.contains or spec.role not in (None, "node")
    ]


def _few(devices: Collection[str]) -> str:
    folded = nodeset.fold(devices)
    if len(folded) <= _MOST_CHARACTERS:
        return folded
    return f"{next(iter(devices))} and {len(devices) - 1:,} more"
