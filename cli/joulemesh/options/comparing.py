"""The options that say what runs are judged by, alike in `compare` and `sweep`."""

import math
from typing import Any

from joulemesh.options.declaring import choice, flag, option
from joulemesh_proto.errors import InputError


def percentage(most: float, said: str, default: str | None = None) -> Any:
    """An option whose value is a share of up to `most`."""

    def share(text: str, name: str) -> float:
        try:
            percent = float(text.strip()[:-1]) if text.strip().endswith("%") else math.nan
        except ValueError:
            percent = math.nan
        if not 0 <= percent <= 100 * most:
            raise InputError(
                f"{name}: {text!r} must be a percentage from 0 to {100 * most:,g}, such as 1.5%"
            )
        return percent / 100

    return option("N%", said, default=default, parse=share)


def metric(default: str) -> Any:
    return option(
        "KEY",
        "total_j, own_gpus_j, or a key of a report's efficiency, such as gb_per_s_per_w;"
        f" by default, {default}.",
        parse=lambda key, _: key.strip().lower(),
    )


meters = choice(
    ["auto", "same", "different"],
    "Whether all runs were read by the very same meters, whose errors then cancel.",
    default="auto",
)
spread = percentage(1, "The standard deviation between repeats, for single runs.")
anyway = flag("Rank even across boundaries, sides or work.")
