"""Read numbers from text, as people and spreadsheets write them."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CURRENCY = r"\s*[$€£¥₹]\s*"
_PATTERNS = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?$"  # noqa: RUF001
    for mark, group in (".,", ",.")
}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that some cells show. Both 1.234 and 1,234 could be written with either."""
    shown = set()
    for cell in {cell.strip() for cell in cells if "." in cell or "," in cell}:
        if len(fits := [mark for mark, pattern in _PATTERNS.items() if re.match(pattern, cell)]) == 1:
            shown.add(fits[0])
    return shown.pop() if len(shown) == 1 else None


def readings(texts: pa.Array) -> dict[str, np.ndarray]:
    """Return the numbers by each decimal mark, with NaN where a text is no number."""
    texts = pc.utf8_normalize(texts, "NFKC")  # it makes plain spaces of no-break ones
    for pattern, plain in ((_CURRENCY, ""), ("\u2212", "-"), (r"^\((.*)\)$", r"-\1"), (r"^(.*\d)-$", r"-\1")):
        texts = pc.replace_substring_regex(texts, pattern, plain)
    percent = pc.ends_with(texts, "%").to_numpy(zero_copy_only=False)
    texts = pc.replace_substring_regex(texts, " ?%$", "")
    infinite = pc.match_substring_regex(texts, r"(?i)^[-+]?inf(inity)?$")
    found = {}
    for mark, pattern in _PATTERNS.items():
        fitting = pc.if_else(pc.or_(pc.match_substring_regex(texts, pattern), infinite), texts, None)
        digits = pc.replace_substring(pc.replace_substring_regex(fitting, rf"^\+|[^-+\w{mark}]", ""), ",", ".")
        found[mark] = digits.cast(pa.float64()).to_numpy(zero_copy_only=False) / np.where(percent, 100, 1)
    return found
