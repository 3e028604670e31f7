"""Byte counts as people write and read them."""

import re

from ray_wds.base.errors import ConfigError

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, value: float | str, may_be_zero: bool = False) -> int:
    """Return the bytes in `value`: a number, or text such as "50GB" or "1.5 GiB"."""
    match = _SIZE.fullmatch(str(value).replace("e+", "e"))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
        if size or (may_be_zero and not float(number)):
            return size
    kind = "a number" if may_be_zero else "a positive number"
    raise ConfigError(f'{name} must be {kind} of bytes or like "50GB", not {value!r}.')


def format_size(size: float) -> str:
    """Write a size so that `parse_size` reads it back, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g}{unit}"
        size /= 1000
    return f"{size:.3g}TB"
