"""What a later GDAL writes into a VRT, and an earlier one passes over without a word. Names are in lower case."""

from pathlib import Path
from xml.etree.ElementTree import Element

from tilepipe.errors import InputError
from tilepipe.formats.gdal.library import gdal_version

# These have always known the band's nodata value, or leave it as it is.
_SPARING_NODATA = ("min", "max", "scale", "replace_nodata", "real")
_REDUCING = ("sum", "mul", "min", "max")


def require_understood(path: Path, node: Element) -> None:
    if (needed := _needed_by(node)) and gdal_version() < needed[1]:
        raise InputError(
            f"{path} has {needed[0]}, which the GDAL in rasterio is too old for; "
            "convert it with the gdal_translate that made it"
        )


def _needed_by(node: Element) -> tuple[str, tuple[int, int]] | None:
    function, arguments = _text(node, "pixelfunctiontype"), node.find("pixelfunctionarguments")
    if node.tag == "kernelfilteredsource" and (name := _text(node, "function")):
        return f"a kernel with the function {name}", (3, 12)
    if _text(node, "exponent") and _is_off(_text(node, "clip")):
        return "a power that is not clipped", (3, 11)
    if arguments is not None and "propagatenodata" in arguments.attrib and function not in _SPARING_NODATA:
        return f"a {function} with propagateNoData", (3, 12)
    # They fail in any window that only one source reaches.
    if function in _REDUCING and not _is_off(_text(node, "skipnoncontributingsources") or "false"):
        return f"a {function} of only those sources that contribute", (3, 12)
    # An earlier GDAL takes it for a number. NaN survives any arithmetic.
    if function not in ("", *_SPARING_NODATA) and _text(node, "nodatavalue") not in ("", "nan"):
        return f"a {function} that must leave nodata out", (3, 12)
    return None


def _text(node: Element, name: str) -> str:
    return (node.findtext(name) or "").strip().lower()


def _is_off(text: str) -> bool:
    return text in ("false", "no", "off", "0")
