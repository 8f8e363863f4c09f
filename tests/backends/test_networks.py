import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tilepipe.backends.networks import build_network
from tilepipe.geometry.windows import make_window

footprints = arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=5), fill=st.just(True)).filter(np.any)


@settings(max_examples=100)
@given(footprints, array_shapes(min_dims=3, max_dims=3, max_side=4), st.floats(0, 1, exclude_max=True))
def test_a_network_selects_the_rank_of_every_window(footprint, block, share):
    window = make_window(3, None, footprint)
    rank = int(share * window.count)
    pixels = np.random.default_rng(0).random((*np.add(block, window.shape) - 1, 200))
    nodes, results = [], np.full((*block, 200), -1.0)
    for kind, *operands in build_network(window, rank, block).operations:
        if kind == "store":
            results[tuple(operands[1:])] = nodes[operands[0]]
        combine = {"min": np.minimum, "max": np.maximum}.get(kind)
        nodes.append(
            combine(*(nodes[n] for n in operands)) if combine else pixels[tuple(operands)] if kind == "load" else None
        )
    windows = np.lib.stride_tricks.sliding_window_view(pixels, window.shape, axis=(0, 1, 2))
    np.testing.assert_array_equal(results, np.sort(windows[..., footprint])[..., rank])


def test_neighbouring_windows_share_their_work():
    network = build_network(make_window(3, (1, 7, 7), None), 24, (1, 2, 4))
    assert network.comparisons / 8 <= 140
