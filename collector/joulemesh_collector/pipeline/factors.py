"""Gives a description the present values of the price and carbon files that it names."""

from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from joulemesh_collector.model.factors import FactorFile, Key
from joulemesh_collector.model.system import System, system_from_json
from joulemesh_collector.store.interface import Store
from joulemesh_proto.errors import InputError


def with_values(system: System) -> System:
    """Of a description that this process read from a file."""
    files = system.factor_files()
    return system.with_factors({key: _read(each, key, system) for key, each in files.items()})


def of_site(system: System) -> System:
    """A collector's own, to be frozen into runs: its files are checked, and only named."""
    with_values(system)
    files = system.factor_files()
    return system.with_factors({key: replace(each, of_site=True) for key, each in files.items()})


def current(store: Store, system: System) -> System:
    """A run's, a request's or the store's own description, ready for `facility.rates`.

    A collector opens no file but those of its own description. Of others it has the values that came
    with them. A store that no collector has served is its user's, who may read any file.
    """
    if not (files := system.factor_files()):
        return system
    served = store.system()
    site = _site(served)
    found: dict[Key, FactorFile | float] = {}
    for key, each in files.items():
        if each.of_site:
            found[key] = _sites_own(each, key, site)
        elif not served and Path(each.file).is_absolute() and Path(each.file).is_file():
            found[key] = _read_or_noted(each, key, system)
        else:
            found[key] = replace(each, file=Path(each.file).name)
    if isinstance(price := files.get("price_per_kwh"), FactorFile) and price.of_site:
        system = replace(system, currency=site.currency or system.currency)
    return system.with_factors(found)


_site = lru_cache(maxsize=2)(system_from_json)


def _sites_own(named: FactorFile, key: Key, site: System) -> FactorFile | float:
    stated: FactorFile | float | None = getattr(site, key)
    if stated is None:
        problem = f"the collector's description no longer has {key}"
        return FactorFile(file=Path(named.file).name, problem=problem)
    return _read_or_noted(stated, key, site) if isinstance(stated, FactorFile) else stated


def _read_or_noted(named: FactorFile, key: Key, system: System) -> FactorFile:
    """A file that has gone bad takes the cost from a report, and not its energy."""
    name = Path(named.file).name
    try:
        return replace(_read(named, key, system), file=name, of_site=False)
    except InputError as error:
        return FactorFile(file=name, problem=str(error).replace(named.file, name))


def _read(named: FactorFile, key: Key, system: System) -> FactorFile:
    try:
        found = Path(named.file).stat()
    except OSError as error:
        raise InputError(f"{key}: cannot read {named.file}: {error.strerror}") from None
    version = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return _read_once(replace(named, steps=b""), key, system.currency, version)


@lru_cache(maxsize=8)
def _read_once(named: FactorFile, key: Key, currency: str | None, _: object) -> FactorFile:
    from joulemesh_collector.formats import factor_files  # Slow to load, and seldom needed.

    return factor_files.read(named, key, currency)
