"""One run with all that its report needs, in one checksummed file that is read anywhere."""

import gzip
import hashlib
import io
import os
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import tzinfo
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Final, cast

import msgspec
import numpy as np
from msgspec import structs

from joulemesh_collector.formats import log_search
from joulemesh_collector.model import source_problems
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.marks import check_mark, to_marks
from joulemesh_collector.model.run import PERFORMANCE, Run
from joulemesh_collector.model.streamed import Streamed, in_order
from joulemesh_collector.model.trace import DeviceClock, Recording, Stamps, Trace
from joulemesh_proto import __version__, layouts, limits
from joulemesh_proto.channels import Channel, Role
from joulemesh_proto.codec import CodecError
from joulemesh_proto.errors import InputError
from joulemesh_proto.layouts import STAMP_LIMIT_NS

NAME = "a joulemesh bundle"
SUFFIX: Final = ".joulemesh"
VERSION: Final = 1

_MAGIC = b"\x89joulemesh\0\r\n\x1a\n"
"""A copy in text mode changes its end, so only its beginning is needed to recognize a bundle."""
_SIGN = _MAGIC[:11]
_HEAD = struct.Struct(f"<{len(_MAGIC)}sHQ")
"""The magic, the version and the length of the description. Any version begins with the first two."""
_DIGEST_BYTES = 32
_MOST_FILE_BYTES = limits.BUNDLE_DESCRIPTION_BYTES + 17 * limits.BUNDLE_READINGS
_PIECE_BYTES = 1 << 16


class _Column(msgspec.Struct):
    channel: Channel
    readings: Annotated[int, msgspec.Meta(ge=0)]
    source: str
    interval_s: float
    simulated: bool


class _Description(msgspec.Struct):
    written_by: str
    run: Run
    traces: list[_Column]
    roles: dict[str, Role]
    clocks: dict[str, DeviceClock]
    findings: list[Finding]
    complete: bool
    own_words: bool = False
    """Its findings quote no other program."""


def shifted(run: Run, by: int) -> Run:
    phases = tuple(
        structs.replace(phase, windows=tuple((a + by, b + by) for a, b in phase.windows))
        for phase in run.phases
    )
    stays = tuple(
        structs.replace(stay, window=(stay.window[0] + by, stay.window[1] + by))
        for stay in run.stays
    )
    facts = run.facts
    if facts.log:
        log = structs.replace(facts.log, shift_ns=facts.log.shift_ns + by)
        facts = structs.replace(facts, log=log)
    if facts.company:
        facts = structs.replace(facts, company=facts.company.shifted(by))
    return structs.replace(run, phases=phases, facts=facts, stays=stays)


def encode(recording: Recording) -> bytes:
    body = io.BytesIO()
    head, tail = pack(Streamed.of(recording), body)
    return head + body.getvalue() + tail


def pack(streamed: Streamed, body: IO[bytes]) -> tuple[bytes, bytes]:
    """Writes the readings to `body`, and returns what a bundle has before and after them."""
    # The description comes first and is known last, so one zlib stream is made in two parts.
    packer, adler, size = zlib.compressobj(3, wbits=-zlib.MAX_WBITS), zlib.adler32(b""), 0
    recording, columns = streamed.about(), []
    for t in streamed.traces():
        columns.append(_Column(t.channel, len(t.values), t.source, t.interval_s, t.simulated))
        if (size := size + 16 * len(t.values)) > 16 * limits.BUNDLE_READINGS:
            raise _too_large(recording.run)
        steps = np.diff(t.stamps_ns + recording.wall_shift_ns, prepend=0)
        planes = _planes(steps) + _planes(t.values.astype(np.float64).view(np.int64))
        adler = zlib.adler32(planes, adler)
        body.write(packer.compress(planes))
    body.write(packer.flush())
    recording = streamed.about()
    description = msgspec.json.encode(
        _Description(
            f"joulemesh {__version__}",
            shifted(recording.run, recording.wall_shift_ns),
            columns,
            recording.roles,
            recording.clocks,
            recording.findings,
            recording.complete,
            own_words=True,
        )
    )
    if len(description) > limits.BUNDLE_DESCRIPTION_BYTES:
        raise _too_large(recording.run)
    packer = zlib.compressobj(3)
    head = _HEAD.pack(_MAGIC, VERSION, len(description)) + packer.compress(description)
    head += packer.flush(zlib.Z_FULL_FLUSH)
    tail = _joined_adler(zlib.adler32(description), adler, size).to_bytes(4)
    return head, tail + _checksum(chain([head], _pieces(body, 0, body.tell()), [tail]))


def _checksum(pieces: Iterator[bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _too_large(run: Run) -> InputError:
    return InputError(
        f"the run {run.name!r} has more than the {limits.BUNDLE_READINGS:,} readings that a bundle"
        " holds; mark its parts with `joulemesh runs add`, and export those"
    )


def _joined_adler(first: int, second: int, second_bytes: int) -> int:
    """The Adler-32 of two texts one after the other, from that of each (RFC 1950, section 8.2)."""
    (first_high, first_low), (high, low) = divmod(first, 1 << 16), divmod(second, 1 << 16)
    high += first_high + second_bytes * (first_low - 1)
    return high % 65521 << 16 | (first_low + low - 1) % 65521


def decode(file: IO[bytes], where: object) -> Recording:
    """`where` names the bundle in a refusal."""
    with _explained(where):
        about, _, traces = _opened_up(file, where)
        return replace(about, traces=list(traces))


def streamed(file: IO[bytes], where: object) -> Streamed:
    """Keep the file open while this is used."""
    with _explained(where):
        about, columns, unread = _opened_up(file, where)
    counts = Counter(column.channel.device for column in columns)
    held = defaultdict[str, list[Trace]](list)

    def traces_of(device: str) -> list[Trace]:
        with _explained(where):
            while len(held[device]) < counts[device]:
                trace = next(unread)
                held[trace.channel.device].append(trace)
        return held.pop(device)

    simulated = any(column.simulated for column in columns)
    return Streamed(lambda: about, traces_of, in_order(about.run, list(counts)), simulated)


@contextmanager
def _explained(where: object) -> Iterator[None]:
    try:
        yield
    except (CodecError, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{where} is damaged ({error}); copy or export it again") from None
    except MemoryError:
        raise InputError(f"{where} does not fit in memory; use a larger machine") from None


def recognizes(path: Path) -> bool:
    return any(_bundles(path))


def read(path: Path, zone: tzinfo | None = None) -> list[Recording]:
    """The runs of a bundle, or of all below a folder, the earliest first."""
    runs: dict[str, tuple[Path, bytes, Recording]] = {}
    for file in _bundles(path):
        try:
            with _opened(file) as stream:
                recording = decode(stream, file)
                stream.seek(-_DIGEST_BYTES, os.SEEK_END)
                digest = stream.read()
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{file} cannot be read ({error}); copy it again") from None
        other, its_digest, _ = runs.setdefault(recording.run.id, (file, digest, recording))
        if its_digest != digest:
            raise InputError(
                f"{other} and {file} are differing bundles of one run; name one of them"
            )
    return sorted((recording for *_, recording in runs.values()), key=lambda each: each.run.span)


def _opened_up(file: IO[bytes], where: object) -> tuple[Recording, list[_Column], Iterator[Trace]]:
    """All but its traces, and those as they are read."""
    # A gzip file tells its size only by being unpacked.
    if file.seek(_MOST_FILE_BYTES) and file.read(1):
        raise CodecError(f"it has over {_MOST_FILE_BYTES / 1e9:.0f} GB, more than any bundle")
    if (end := file.seek(0, os.SEEK_END) - _DIGEST_BYTES) < _HEAD.size:
        raise CodecError("it is cut off")
    file.seek(0)
    magic, version, length = _HEAD.unpack(file.read(_HEAD.size))
    if magic != _MAGIC:
        raise CodecError("its first bytes are wrong, as after a copy in text mode")
    if version > VERSION:
        raise InputError(
            f"{where} is a bundle of version {version}, and joulemesh {__version__} reads up to"
            f" version {VERSION}; upgrade joulemesh"
        )
    if _checksum(_pieces(file, 0, end)) != file.read(_DIGEST_BYTES):
        raise CodecError("its checksum does not match, so it is cut off or was changed")
    if length > limits.BUNDLE_DESCRIPTION_BYTES:
        raise CodecError(f"it announces a description of {length:,} bytes")
    body = _Inflater(_pieces(file, _HEAD.size, end))
    told = msgspec.json.decode(body.take(length), type=_Description)
    _check(told)
    findings = told.findings if told.own_words else source_problems.withheld(told.findings)
    about = Recording(told.run, [], told.roles, told.clocks, findings, told.complete)
    return about, told.traces, _traces(told.traces, body)


def _pieces(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    for at in range(start, end, _PIECE_BYTES):
        file.seek(at)
        yield file.read(min(_PIECE_BYTES, end - at))


def _check(told: _Description) -> None:
    """A sound checksum does not show that joulemesh wrote the file."""
    if (readings := sum(column.readings for column in told.traces)) > limits.BUNDLE_READINGS:
        raise CodecError(f"it announces {readings:,} readings")
    names = [phase.name for phase in told.run.phases]
    if PERFORMANCE not in names or len(set(names)) < len(names):
        raise CodecError("its run needs a performance phase, and each phase once")
    for phase in told.run.phases:
        edges = [edge for window in phase.windows for edge in window]
        if not edges or edges != sorted(edges) or edges[0] < 0 or edges[-1] >= STAMP_LIMIT_NS:
            raise CodecError(f"the windows of its phase {phase.name[:80]!r} are out of order")
    try:
        for mark in to_marks(told.run):
            check_mark(mark)
    except InputError as error:
        raise CodecError(str(error)) from None
    for column in told.traces:
        layout = layouts.make_layout(0, "", {}, [column.channel], interval_s=column.interval_s)
        layouts.check_layout(layout)


def _traces(columns: list[_Column], body: "_Inflater") -> Iterator[Trace]:
    for each in columns:
        stamps = np.cumsum(_integers(body.take(8 * each.readings)))
        values = _integers(body.take(8 * each.readings)).view(np.float64)
        in_range = (stamps > -STAMP_LIMIT_NS) & (stamps < STAMP_LIMIT_NS)
        if not ((np.abs(values) <= limits.LARGEST).all() and in_range.all()):
            raise CodecError(f"the channel {each.channel.name[:80]!r} has impossible readings")
        yield Trace(each.channel, stamps, values, each.source, each.interval_s, each.simulated)
    body.finish()


def _planes(integers: Stamps) -> bytes:
    """The first bytes of all, then the second ones: the high ones repeat, and so compress well."""
    return integers.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes()


def _integers(planes: bytearray) -> Stamps:
    rows = np.frombuffer(planes, np.uint8).reshape(8, len(planes) // 8).T
    return rows.copy().view("<i8").ravel().astype(np.int64, copy=False)


class _Inflater:
    """Never unpacks more than it is asked for."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._zlib = zlib.decompressobj()

    def take(self, count: int) -> bytearray:
        if len(taken := self._up_to(count)) < count:
            raise CodecError("it holds less than it announces")
        return taken

    def finish(self) -> None:
        if self._up_to(1) or not self._zlib.eof:
            raise CodecError("it does not end where it announces")

    def _up_to(self, count: int) -> bytearray:
        taken = bytearray()
        while len(taken) < count and not self._zlib.eof:
            piece = self._zlib.unconsumed_tail or next(self._pieces, b"")
            more = self._zlib.decompress(piece, count - len(taken))
            if not (piece or more):
                break
            taken += more
        return taken


def _bundles(path: Path) -> Iterator[Path]:
    return filter(_is_bundle, log_search.files(path, skipped=()))


def _is_bundle(path: Path) -> bool:
    """A file that is named as one is one, so that damage to its beginning is reported."""
    if not os.path.isfile(path):
        return False
    try:
        with _opened(path) as stream:
            return stream.read(len(_SIGN)) == _SIGN or path.suffix == SUFFIX
    except (OSError, EOFError, zlib.error):
        return path.suffix == SUFFIX


def _opened(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")
