"""Units of length and time, by the names that OME-Zarr has for them."""

_PREFIXES = {
    **{"y": "yocto", "z": "zepto", "a": "atto", "f": "femto", "p": "pico", "n": "nano", "m": "milli", "c": "centi"},
    **dict.fromkeys("u\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}", "micro"),
    **{"d": "deci", "": "", "h": "hecto", "k": "kilo", "M": "mega", "G": "giga", "T": "tera", "P": "peta"},
}
_LENGTHS = {
    **{f"{symbol}m": f"{prefix}meter" for symbol, prefix in _PREFIXES.items()},
    **{"micron": "micrometer", "\\u00B5m": "micrometer", "in": "inch", "ft": "foot", "yd": "yard", "mi": "mile"},
    **dict.fromkeys(("\N{ANGSTROM SIGN}", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", "\\u00C5"), "angstrom"),
}
_TIMES = {
    **{f"{symbol}s": f"{prefix}second" for symbol, prefix in _PREFIXES.items()},
    **{"sec": "second", "msec": "millisecond", "min": "minute", "h": "hour", "hr": "hour", "d": "day"},
}
LENGTHS, TIMES = frozenset(_LENGTHS.values()), frozenset(_TIMES.values())
_NAMES = {**_LENGTHS, **_TIMES, **{name: name for name in LENGTHS | TIMES}}


def unit_name(text: object) -> str | None:
    """An unknown unit stays as it was written."""
    unit = str(text or "").strip()
    if unit.lower() in ("", "pixel", "pixels", "px", "reference frame"):
        return None
    return _NAMES.get(unit) or _NAMES.get(unit.lower().removesuffix("s").replace("metre", "meter"), unit)
