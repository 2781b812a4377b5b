"""The spellings of a date, and of a time of day."""

import functools
import re
from datetime import date
from typing import Literal

Order = Literal["dmy", "mdy", "ymd"] | None
"""Of a date's day, month and year. A year of four digits is known wherever it stands."""
ORDERS: tuple[Order, ...] = ("dmy", "mdy", "ymd")

HOUR_NS = 3600 * 10**9
DAY_NS = 24 * HOUR_NS

SECONDS = re.compile(r"([^:]*:\d\d):([0-5]\d(?:[.,]\d+)?)(?![:\d])(.*)", re.ASCII)
"""A time's minute, its seconds and the rest. A long file is quick if each minute is parsed once."""

_FLAGS = re.ASCII | re.IGNORECASE
_SPLIT = re.compile(
    r"(?<![\d:+])\d\d?:\d\d|(?<=\d{8}[T_ -])\d{6}|(?<=^20\d{6})\d{4}(\d\d(\d{3}){0,3})?([.,]\d+)?$"
    r"|(?<=\d[ T_])\d\d[.-]\d\d[.-]\d\d(?![\d/])"
)
_LATE_YEAR = re.compile(r"(.*:\d\d\S*(?: \S+)*) (\d{4})")
_CLOCK = re.compile(
    r"(\d\d?)([:.-]?)(\d\d)(?:\2(\d\d)(?:(?:[.,:_]|(?<=\d{6}))(\d+))?)?\s*(?:([ap])\.?m\.?)?"
    r"\s*(z|utc|gmt)?\s*(?:([+-])(\d\d?)(?::?([0-5]\d))?(?: ?\(?[a-z ]+\)?)?)?",
    _FLAGS,
)
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b|\b(at|of)\b")
_MONTHS = "january february march april may june july august september october november december"
# Only those that mean one offset: CST, IST and BST each mean several.
ZONE_HOURS = {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
ZONE_HOURS |= {"JST": 9, "KST": 9, "EDT": -4, "MDT": -6, "PDT": -7}
_EPOCH_DAY = date(1970, 1, 1).toordinal()


def split(cell: str) -> tuple[str, str]:
    """A stamp's date and its time of day, either of which may be empty."""
    if not (match := _SPLIT.search(cell)):
        return cell, ""
    day, time = cell[: match.start()].rstrip(" Tt,_-@"), cell[match.start() :]
    if not day and (late := re.fullmatch(r"(.*?),? (\d+[/.-]\w+[/.-]\d+)", time)):
        return late[2], late[1]
    # As `date` prints it: Mon Jan  5 10:00:00 UTC 2026.
    if time[-5:-4] == " " and (late := _LATE_YEAR.fullmatch(time)):
        return f"{day} {late[2]}", late[1]
    return day, time


@functools.lru_cache(maxsize=4096)
def day_ns(text: str, order: Order) -> int | None:
    """Its midnight, in nanoseconds since 1970. None if it is no date, or needs an `order`."""
    if order is None:
        either = {day_ns(text, "dmy"), day_ns(text, "mdy")} - {None}
        return either.pop() if len(either) == 1 else None
    plain = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", _WEEKDAY.sub(" ", text.lower()).strip())
    try:
        day, month, year = re.split(r"[\s/.,年月日-]+", plain.strip(" .,日"))
        if (order == "ymd" and (day + month).isdecimal()) or (len(day) == 4 and day.isdecimal()):
            day, year = year, day
        elif not day.isdecimal() or (month.isdecimal() and order == "mdy"):
            day, month = month, day
        named = (n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(month))
        number = int(month) if month.isdecimal() or len(month) < 3 else next(named, 0)
        found = date(int(year) + 2000 * (len(year) == 2), number, int(day))
    except (ValueError, OverflowError):
        return None
    return (found.toordinal() - _EPOCH_DAY) * DAY_NS if 1971 <= found.year <= 2100 else None


def is_date(text: str) -> bool:
    return any(day_ns(text, order) for order in ORDERS)


def clock_ns(text: str) -> tuple[int, bool] | None:
    """Nanoseconds since midnight, and whether it has a zone, in which case they are UTC's."""
    time, _, name = text.rpartition(" ")
    if name in ZONE_HOURS and not re.search(r"[+-]", time):
        text = f"{time}{ZONE_HOURS[name]:+}"
    if not (match := _CLOCK.fullmatch(text.replace("\u202f", " ").replace("\xa0", " "))):
        return None
    hours, _, minutes, seconds, fraction, half, utc, sign, zone_h, zone_min = match.groups("")
    hour, minute, second = int(hours), int(minutes), int(seconds or 0)
    if hour > (12 if half else 23) or minute > 59 or second > 59 or int(zone_h or 0) > 14:
        return None
    if half:
        hour = hour % 12 + 12 * (half in "pP")
    if sign:
        minute -= int(sign + "1") * (int(zone_h) * 60 + int(zone_min or 0))
    whole = (hour * 60 + minute) * 60 + second
    return whole * 10**9 + int(fraction.ljust(9, "0")[:9]), bool(utc or sign)
