"""Read dates and times from text, as people and spreadsheets write them."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAY = 86_400 * 10**6
"""In microseconds, which is the unit of all times here."""

_DATE = r"\d{1,4}[-/. ]+(?:\d{1,2}|[a-z]{3,9})[-/., ]+\d{1,4}|[a-z]{3,9}[-. ]+(?:\d{1,2},? )?\d{4}|\d{4}[-/]\d\d"
_STAMP = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>{_DATE})?"
    r"(?:(?:^|[ T,]+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<zone_hour>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_FORMATS = [
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m"),
    *(each.replace("%b", month) for each in ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y") for month in ("%b", "%B")),
]


def readings(texts: pa.Array) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the times since 1970 by each spelling that fits the most texts, and which texts those are.

    There are two if the texts do not tell whether the day or the month comes first.
    """
    parts = pc.extract_regex(texts, _STAMP)
    fits = parts.is_valid().to_numpy(zero_copy_only=False)
    if not fits.any():
        return [], fits

    def number(name: str) -> np.ndarray:
        text = pc.replace_substring_regex(pc.replace_substring(parts.field(name), ",", "."), r"^$", "0")
        return text.cast(pa.float64()).fill_null(0).to_numpy()

    half, hour, zone = pc.utf8_lower(parts.field("half")).to_numpy(False), number("hour"), number("zone_hour")
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm")) - zone
    minutes = 60 * hour + number("minute") - np.copysign(number("zone_minute"), zone)
    clock = np.round((60 * minutes + number("second")) * 1e6).astype(np.int64)

    dates = parts.field("date").dictionary_encode(null_encoding="encode")
    distinct = [text or "" for text in dates.dictionary.to_pylist()]
    # Dates with dots have the day first, wherever they are written.
    formats = [each for each in _FORMATS if not (each.startswith("%m") and any("." in text for text in distinct))]
    days = [np.array([_day(text, each) for text in distinct], float)[dates.indices.to_numpy()] for each in formats]
    counts = [np.count_nonzero(fits & ~np.isnan(each)) for each in days]
    best = [each for each, count in zip(days, counts, strict=True) if count == max(counts)]
    fits = fits & ~np.isnan(best[0])
    best = [best[0], *(each for each in best[1:] if (each[fits] != best[0][fits]).any())]
    return [np.nan_to_num(each).astype(np.int64) * DAY + clock for each in best], fits


def _day(text: str, spelling: str) -> float:
    if not text:  # a time of day alone
        return 0
    if not re.fullmatch(r"\d\.\d+\.\d\d?|\d+\.\d\.\d\d?", text):  # that is a version
        with suppress(ValueError):
            return (datetime.strptime(re.sub(r"[-/., ]+", " ", text), spelling).date() - date(1970, 1, 1)).days
    return np.nan
