"""Finds the logs of one format in a file or under a folder, by what they begin with."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from joulemesh_collector.formats import text
from joulemesh_proto.errors import InputError

# A result folder may also hold the data set, whose files are many and never logs.
_DATA = frozenset(
    {".npz", ".npy", ".tfrecord", ".h5", ".hdf5", ".pt", ".bin", ".safetensors", ".parquet"}
    | {".jpg", ".jpeg", ".png", ".pdf", ".zip", ".xlsx", ".csv", ".pfw", ".py", ".md"}
)

Part = TypeVar("Part")


def files(path: Path, deep: bool = True, skipped: Collection[str] = _DATA) -> Iterator[Path]:
    """The file itself, or the plain files under the folder in order, without hidden ones."""
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if deep and not name.startswith("."))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() not in skipped and file.is_file():
                yield file


def matching(path: Path, test: Callable[[str], object], deep: bool = True) -> Iterator[Path]:
    for file in files(path, deep):
        try:
            head = text.read_head(file) if file == path else text.ascii_head(file)
        except InputError:
            if file == path:
                raise
            continue
        if test(head):
            yield file


def run_name(file: Path, root: Path) -> str:
    """The log's stem, after the folders that lead to it from the one that the user named."""
    folders = () if not root.is_dir() else file.parent.relative_to(root).parts
    return "/".join([*folders, text.stem(file)])


def runs(
    path: Path, test: Callable[[str], object], split: Callable[[Path], Sequence[Part]]
) -> Iterator[tuple[str, Part, Path]]:
    """Each part of each log that matches, with a name for its run and with its file."""
    for file in matching(path, test):
        name, parts = run_name(file, path), split(file)
        for number, part in enumerate(parts, 1):
            yield f"{name}/{number}" if len(parts) > 1 else name, part, file
