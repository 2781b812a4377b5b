"""The Python API's lists and edits of stored runs."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from joulemesh.api import calling


def runs(
    *names: str,
    where: Mapping[str, object] | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    sort: Literal["newest", "energy"] = "newest",
    limit: int = 0,
    **place: object,
) -> list[dict[str, Any]]:
    """The runs of `joulemesh runs list --json`. `place` is as in `load`, such as `collector=`."""
    words = calling.words(where=where, since=since, until=until, sort=sort, limit=limit, **place)
    return _ask("list", [*words, "--", *names])


def edit(
    run: str,
    *,
    name: str | None = None,
    labels: Mapping[str, object] | None = None,
    unlabel: Sequence[str] = (),
    **place: object,
) -> dict[str, Any]:
    """Changes a run's name or labels as `joulemesh runs edit` does, and gives it as `runs` does."""
    words = calling.words(name=name, label=labels, unlabel=unlabel, **place)
    return _ask("edit", [*words, "--", run])[0]


def _ask(action: str, words: list[str]) -> list[dict[str, Any]]:
    answer = calling.answer({"do": action, "words": words})
    return list(json.loads(answer)["runs"])
