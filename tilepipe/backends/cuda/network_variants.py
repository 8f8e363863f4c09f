"""The shape of a selection network's kernel on a device, and the code that is generated for it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.variant import Pixels, Variant, header_of
from tilepipe.backends.networks import Network, build_network
from tilepipe.geometry.regions import Shape, ceil_div
from tilepipe.geometry.windows import Window
from tilepipe.ops.rank import LOWER_MIDDLE, RankRule

# A longer network for missing pixels is no faster than a tile sort, and slower to compile. By bytes a key.
_MOST_GAP_COMPARISONS = {4: 1400, 8: 700}
_COMPARISONS = {"min": "const Key v{node} = lesser(v{0}, v{1});", "max": "const Key v{node} = greater(v{0}, v{1});"}


def choose_network(window: Window, rule: RankRule, pixels: Pixels, device: Device, even: str) -> Variant | None:
    """None if another algorithm is better."""
    block, *launch = _network_shape(window, pixels)
    # NVRTC takes several times as long over a large network for the newer cards.
    share = algorithms.compile_share(window, even) / (2 if device.architecture >= 100 else 1)
    blocks = [block, (1, block[1], 2), (1, 1, 2)]
    fitting = algorithms.network_block("cuda", window, rule.among(window.count), pixels.dtype, blocks, share)
    if fitting is None:
        return None
    variant = network_variant(window, rule, pixels, device, even, fitting, *launch)
    return variant if variant.shared_bytes <= device.shared_bytes else None


def _network_shape(window: Window, pixels: Pixels) -> tuple[Shape, int, int, int]:
    """The block of one thread, warps, blocks that each thread does in turn, and thread blocks at once.

    These are the fastest of a sweep on an H200.
    """
    depth, height, _ = window.shape
    size = pixels.dtype.itemsize
    if depth > 1:
        return (2, min(2, height), 2), 4, 1, 2
    if size == 8 or (not window.is_box and window.count > 49):
        return (1, min(2, height), 4), 4, 2, 2
    if window.count <= 9:
        return (1, min(2, height), 4), 4, *((4, 8) if size <= 2 else (2, 10))
    rows = 2 if 49 < window.count <= 81 else 4
    return (1, min(rows, height), 4), 4, 2 if window.count <= 121 else 1, 3 if window.count <= 49 else 2


def network_variant(
    window: Window,
    rule: RankRule,
    pixels: Pixels,
    device: Device,
    even: str,
    block: Shape,
    warps: int,
    turns: int,
    blocks: int,
) -> Variant:
    # Before sm_90 the two-lane min and max are emulated, at several instructions each.
    lanes = 2 if pixels.dtype.itemsize <= 2 and device.architecture >= 90 else 1
    half = block[1] * warps * turns
    tile = block[0], lanes * half, 32 * block[2]
    # This length puts the 32 columns that a warp stages into different banks.
    strand = max(32 + 32 // block[2] % 32, ceil_div(tile[2] + window.shape[2] - 1, block[2]))
    rows = (tile[0] + window.shape[0] - 1) * (half + window.shape[1] - 1)
    key_bytes, rank = max(4, pixels.dtype.itemsize), rule.among(window.count)
    shared = rows * block[2] * strand * key_bytes
    gap_block = _gap_block(window, rank, block, key_bytes) if pixels.has_nodata or pixels.dtype.kind == "f" else None
    # An even window has two middles everywhere, which take a kernel each.
    rules = [rule, LOWER_MIDDLE] if even == "mean" and window.count % 2 else [rule]
    constants = dict(zip(("BZ", "BY", "BX"), block, strict=True), LANES=lanes, STRAND=strand)
    constants |= {"GAP_ROWS": gap_block[1] if gap_block else 0, "PICKS": len(rules) if gap_block else 1}
    generated = {
        "variant.cuh": header_of(
            window, pixels, tile, 32 * warps, shared, blocks, constants | {"WINDOW_PIXELS": window.count}
        ),
        "network.inc": _network_source(build_network(window, rank, block)),
        "gaps.inc": "".join(f"{line}\n" for line in _gap_source(window, rules, gap_block)) if gap_block else "",
    }
    return Variant("network", generated, tile, 32 * warps, shared, blocks, leaves_out_missing=gap_block is not None)


def _gap_block(window: Window, rank: int, block: Shape, key_bytes: int) -> Shape | None:
    if window.count > algorithms.MOST_WITH_ANY_MISSING:
        return None
    blocks = [(1, rows, block[2]) for rows in (2, 1) if rows <= block[1]]
    most = _MOST_GAP_COMPARISONS[key_bytes]
    return next((each for each in blocks if build_network(window, rank, each, rank).comparisons <= most), None)


def _network_source(network: Network) -> str:
    forms = {
        "load": "const Key v{node} = load({0}, {1}, {2});",
        "store": "results[{1}][{2}][{3}] = v{0};",
    } | _COMPARISONS
    return "".join(
        forms[kind].format(*operands, node=node) + "\n" for node, (kind, *operands) in enumerate(network.operations)
    )


def _gap_source(window: Window, rules: list[RankRule], block: Shape) -> Iterator[str]:
    """Each load notes in a bit whether its pixel is missing. A window's count of those bits picks among its ranks."""
    highest = rules[0].among(window.count)
    operations = build_network(window, highest, block, highest).operations
    places = [tuple(operands) for kind, *operands in operations if kind == "load"]
    bits, stores = {place: divmod(number, 32) for number, place in enumerate(places)}, Counter[tuple[int, ...]]()
    yield f"u32 gaps[{ceil_div(len(bits), 32)}] = {{}};"
    for node, (kind, *operands) in enumerate(operations):
        if kind == "load":
            word, bit = bits[tuple(operands)]
            yield f"const Key v{node} = load({', '.join(map(str, operands))}, gaps[{word}], {1 << bit:#x}u);"
        elif kind == "store":
            value, _, y, x = operands
            rank, own = stores[y, x], f"picked[{y}][{x}]"
            stores[y, x] += 1
            if not rank:  # the least, which needs every pixel of the window
                masks = Counter[int]()
                for word, bit in (
                    bits[tuple(place)] for place in np.add(np.argwhere(window.footprint), (0, y, x)).tolist()
                ):
                    masks[word] += 1 << bit
                counts = (f"__popc(gaps[{word}] & {mask:#x}u)" for word, mask in masks.items())
                yield f"{own}.absent = {' + '.join(counts)};"
            for number, rule in enumerate(rules):
                served = [absent for absent in range(window.count) if rule.among(window.count - absent) >= rank]
                if served:
                    yield f"if ({own}.absent <= {max(served)}) " * bool(rank) + f"{own}.keys[{number}] = v{value};"
        else:
            yield _COMPARISONS[kind].format(*operands, node=node)
