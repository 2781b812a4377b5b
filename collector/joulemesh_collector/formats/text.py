"""Opens users' text files, however they were compressed or encoded."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from joulemesh_proto import limits
from joulemesh_proto.errors import InputError

HEAD_BYTES = 1 << 16

_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 20
_OPENING_BYTES = 64
# Programs write JSON of any size on one line. The zeros and high bytes are of wide encodings.
_JSON = re.compile(rb'[\s\[\0\xbb-\xff]*\{[\s\0]*"')
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 32 << 20
"""Of a gzip file, after which its whole size is foretold."""


def read_text(path: Path, size: int = -1) -> str:
    """The file, or its first `size` bytes after decompression, with "\\n" for every line end."""
    import chardet  # Slow to load, and `joulemesh run` may never need it.

    data = _bytes(path, size)
    # What is no text at all, such as a workbook, has no encoding.
    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    text = data.decode(encoding, "replace")
    del data  # Or a large file would be held three times below.
    if not text or (size < 0 and text.isspace()):
        raise InputError(f"{path} is empty; copy it again, or check what wrote it")
    if "\r" in text:
        # A lone CR among LFs is a progress bar's, and editors don't count it as a line.
        text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return text


def read_head(path: Path, size: int = HEAD_BYTES) -> str:
    return read_text(path, size)


def ascii_head(path: Path) -> str:
    """The ASCII in its head, in any of the encodings. Quick enough to search thousands of files."""
    return (
        _bytes(path, HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore").replace("\r", "\n")
    )


def pieces(content: str) -> Iterator[str]:
    """Whole lines, a megabyte or so at a time, without the line end between two pieces."""
    start = 0
    while (end := content.find("\n", start + _PIECE_BYTES)) >= 0:
        yield content[start:end]
        start = end + 1
    yield content[start:]


def lines(content: str) -> Iterator[str]:
    """As `content.split("\\n")`, without holding them all."""
    return chain.from_iterable(piece.split("\n") for piece in pieces(content))


def plain_name(path: Path) -> str:
    """The file's name as it was before compression."""
    return path.stem if path.suffix.lower() == ".gz" else path.name


def stem(path: Path) -> str:
    return Path(plain_name(path)).stem


def _bytes(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP_MAGIC):
                final_size = partial(max, os.fstat(file.fileno()).st_size)
                return file.read(size) if size >= 0 else _whole(path, file, final_size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                if size >= 0:
                    return unpacked.read(size)
                return _whole(path, unpacked, partial(_unpacked_size, file))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; check the path") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder; name a file in it") from None
    except EOFError:
        raise InputError(f"{path} is a gzip file that is cut off; copy it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy it again") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}); check the path and its permissions"
        ) from None


def _unpacked_size(packed: io.BufferedReader, so_far: int) -> float:
    """What a gzip file will come to, since unpacking it up to the limit takes many seconds."""
    if so_far < _SAMPLE_BYTES or not packed.seekable():
        return so_far
    size = os.fstat(packed.fileno()).st_size
    expected = so_far * size / packed.tell()
    # Its last four bytes have its size, but modulo 4 GiB, and only if it is whole and in one piece.
    stated = int.from_bytes(os.pread(packed.fileno(), 4, size - 4), "little")
    return max(so_far, stated if abs(stated - expected) < expected / 2 else expected / 1.25)


def _whole(path: Path, file: io.BufferedIOBase, final_size: Callable[[int], float]) -> bytes:
    """Reads in pieces, so that a file is refused as soon as it is seen to pass a limit."""
    data, line_length, opening = io.BytesIO(), 0, b""
    while piece := file.read(_PIECE_BYTES):
        if final_size(data.tell() + len(piece)) > limits.FILE_BYTES:
            raise InputError(
                f"{path} holds more than {limits.FILE_BYTES / 2**30:g} GiB; cut out the part around"
                " the run"
            )
        data.write(piece)
        ends = [at for at in (piece.find(b"\n"), piece.find(b"\r")) if at >= 0]
        line_length += min(ends, default=len(piece))
        opening += piece[: _OPENING_BYTES - len(opening)]
        if line_length > limits.LINE_BYTES and not _JSON.match(opening):
            raise InputError(
                f"{path} has a line of more than {limits.LINE_BYTES >> 20} MiB; check that it is"
                " the right file, and that it is whole"
            )
        if ends:
            start = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
            line_length, opening = len(piece) - start, piece[start : start + _OPENING_BYTES]
    return data.getvalue()
