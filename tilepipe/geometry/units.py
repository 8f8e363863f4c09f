"""Units of length and time, by the names that OME-Zarr has for them."""

# Each with its symbols and its power of ten.
_PREFIXES = {
    **{"yocto": ("y", -24), "zepto": ("z", -21), "atto": ("a", -18), "femto": ("f", -15), "pico": ("p", -12)},
    **{"nano": ("n", -9), "micro": ("u\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}", -6), "milli": ("m", -3)},
    **{"centi": ("c", -2), "deci": ("d", -1), "hecto": ("h", 2), "kilo": ("k", 3), "mega": ("M", 6)},
    **{"giga": ("G", 9), "tera": ("T", 12), "peta": ("P", 15)},
}
_SYMBOLS = {"": "", **{symbol: prefix for prefix, (symbols, _) in _PREFIXES.items() for symbol in symbols}}
METERS = {
    **{f"{prefix}meter": 10.0**power for prefix, (_, power) in _PREFIXES.items()},
    **{"meter": 1.0, "angstrom": 1e-10, "inch": 0.0254, "foot": 0.3048, "yard": 0.9144, "mile": 1609.344},
}
SECONDS = {
    **{f"{prefix}second": 10.0**power for prefix, (_, power) in _PREFIXES.items()},
    **{"second": 1.0, "minute": 60.0, "hour": 3600.0, "day": 86400.0},
}
_LENGTHS = {
    **{f"{symbol}m": f"{prefix}meter" for symbol, prefix in _SYMBOLS.items()},
    **{"micron": "micrometer", "\\u00B5m": "micrometer", "in": "inch", "ft": "foot", "yd": "yard", "mi": "mile"},
    **dict.fromkeys(("\N{ANGSTROM SIGN}", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", "\\u00C5"), "angstrom"),
}
_TIMES = {
    **{f"{symbol}s": f"{prefix}second" for symbol, prefix in _SYMBOLS.items()},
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


def unit_symbol(name: str | None, *, is_time: bool) -> str | None:
    """As OME-XML spells it; None for what is no unit of that kind."""
    symbols = [symbol for symbol, its_name in (_TIMES if is_time else _LENGTHS).items() if its_name == name]
    wanted = ("\N{MICRO SIGN}", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}")
    return min(symbols, key=lambda symbol: not symbol.startswith(wanted), default=None)
