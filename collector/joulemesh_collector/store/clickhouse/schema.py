"""Creates the store on its servers, and tells which part of which store a server holds."""

import secrets
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from joulemesh_collector.store.clickhouse.connection import Connection, ServerError, literal
from joulemesh_collector.store.clickhouse.records import KEY, TYPES, Kind, Record, to_native
from joulemesh_collector.store.interface import StoreError
from joulemesh_collector.store.location import Servers

FORMAT = 1
_NOT_THERE = (60, 81)
_BEING_CREATED = (57, 82, 242)
"""The errors that come while another process is creating the same."""
_ATTEMPTS = 100
_VIEW = "SELECT {} AS id, {} AS store_format, {} AS shard, {} AS shards, {} AS replicas"


class Identity(NamedTuple):
    id: str
    format: int
    shard: int
    shards: int
    replicas: int
    major: int
    minor: int
    """These two are of ClickHouse's version."""


def identity(connection: Connection, database: str, view: str = "identity") -> Identity | None:
    try:
        rows = connection.words(f"SELECT *, version() FROM `{database}`.{view}")
    except ServerError as error:
        if error.code in _NOT_THERE:
            return None
        raise
    try:
        [(store_id, *numbers, version)] = rows
        found = Identity(store_id, *map(int, [*numbers, *version.split(".")[:2]]))
    except (ValueError, TypeError):
        raise ServerError(f"{connection.host}: {database} there is no joulemesh store") from None
    if found.format > FORMAT:
        raise StoreError(
            f"{connection.host} has store format {found.format}, and this joulemesh reads up to"
            f" {FORMAT}; upgrade joulemesh"
        )
    return found


def store_id(servers: Servers, *, create: bool) -> str:
    """A store is created only if every server answers and none has one, so never over a lost part."""
    with ExitStack() as stack:
        shards = [
            [stack.enter_context(closing(Connection(servers, host))) for host in replicas]
            for replicas in servers.shards
        ]
        failures = []
        for connection in (each for replicas in shards for each in replicas):
            try:
                if found := identity(connection, servers.database, "ready"):
                    return found.id
            except ServerError as error:
                failures.append(str(error))
        if failures:
            raise StoreError(f"cannot open the store {servers}: {'; '.join(failures)}")
        if not create:
            raise StoreError(f"there is no store at {servers}; check the name of its database")
        attempts = 0
        while True:
            try:
                return _create(shards, servers.database)
            except ServerError as error:
                if error.code not in _BEING_CREATED or (attempts := attempts + 1) > _ATTEMPTS:
                    raise StoreError(f"cannot create the store {servers}: {error}") from None
            time.sleep(0.1)


def _create(shards: list[list[Connection]], database: str) -> str:
    """The first server settles the id, however many processes try at once."""
    chosen = secrets.token_hex(12)
    views: list[tuple[Connection, str]] = []
    for shard, replicas in enumerate(shards):
        for replica, connection in enumerate(replicas):
            place = shard, len(shards), len(replicas)
            view = _VIEW.format(literal(chosen), FORMAT, *place)
            connection.ask(f"CREATE DATABASE IF NOT EXISTS `{database}`")
            connection.ask(f"CREATE VIEW IF NOT EXISTS `{database}`.identity AS {view}")
            if not (found := identity(connection, database)):
                vanished = f"{connection.host}: the database {database} has vanished"
                raise ServerError(vanished, _BEING_CREATED[0])
            if found[2:5] != place or (views and found.id != chosen):
                raise ServerError(
                    f"{connection.host} has a part of another store in the database {database};"
                    " drop that database, or name another"
                )
            chosen = found.id
            connection.ask(_table(database, found, replica))
            views.append((connection, _VIEW.format(literal(chosen), FORMAT, *place)))
        # A replica can tell that it is current only from a log that has an entry.
        replicas[0].ask(insert(database), to_native([Record(Kind.FOUNDED)]))
    for connection, view in views:
        connection.ask(f"CREATE VIEW IF NOT EXISTS `{database}`.ready AS {view}")
    return chosen


def _table(database: str, place: Identity, replica: int) -> str:
    columns = ", ".join(f"{name} {type_name}" for name, type_name in TYPES.items())
    engine = "ReplacingMergeTree(version)"
    if place.replicas > 1:
        path = literal(f"/joulemesh/{place.id}/{place.shard}")
        engine = f"ReplicatedReplacingMergeTree({path}, '{replica:d}', version)"
    # Rows are kilobytes, so the usual 8,192 to a granule would make every read a large one.
    settings = "index_granularity = 64"
    if place.major >= 21:
        settings += ", fsync_after_insert = 1, fsync_part_directory = 1"
        settings += ", min_rows_to_fsync_after_merge = 1"
        if place.replicas > 1:
            settings += ", min_compressed_bytes_to_fsync_after_fetch = 1"
    return (
        f"CREATE TABLE IF NOT EXISTS `{database}`.records ({columns}) ENGINE = {engine}"
        f" ORDER BY ({KEY}) SETTINGS {settings}"
    )


def insert(database: str) -> str:
    return f"INSERT INTO `{database}`.records FORMAT Native"
