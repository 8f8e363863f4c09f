import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilepipe.geometry.edges import extend_into, read_extended
from tilepipe.geometry.regions import Region

PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
shapes = st.tuples(st.integers(1, 9), st.integers(1, 9))
regions = st.builds(
    Region.at, st.tuples(st.integers(-25, 15), st.integers(-25, 15)), st.tuples(st.integers(1, 30), st.integers(1, 30))
)


@pytest.mark.parametrize("mode", PAD_MODES)
@settings(max_examples=150)
@given(shapes, regions)
def test_any_region_equals_numpy_padding(mode, shape, region):
    image = 1 + np.arange(shape[0] * shape[1]).reshape(shape)
    block = read_extended(lambda part: image[part.slices], shape, region, mode, image.dtype.type(0))
    np.testing.assert_array_equal(block, np.pad(image, 50, PAD_MODES[mode])[region.relative_to((-50, -50)).slices])


@pytest.mark.parametrize("mode", PAD_MODES)
def test_the_image_is_read_straight_into_the_block(mode):
    image, block, direct = np.arange(400).reshape(20, 20), np.full((12, 9), -1), []

    def read_into(part, out):
        out[...] = image[part.slices]
        direct.extend([part] * np.shares_memory(out, block))

    extend_into(block, read_into, image.shape, Region((-2, 13), (10, 22)), mode, image.dtype.type(0))
    np.testing.assert_array_equal(block, np.pad(image, 2, PAD_MODES[mode])[:12, 15:])
    assert direct == [Region((0, 13), (10, 20))]


def test_wrap_reads_only_the_far_rim():
    asked = []

    def read(region):
        asked.append(region)
        return np.zeros(region.shape)

    read_extended(read, (1000,), Region((-3,), (13,)), "wrap", np.float64(0))
    assert asked == [Region((0,), (13,)), Region((997,), (1000,))]


@settings(max_examples=150)
@given(shapes, regions)
def test_without_covers_the_rest_once(shape, hole):
    covered = np.zeros(shape, int)
    whole = Region.whole(shape)
    for piece in [*whole.without(hole), whole.intersect(hole)]:
        covered[piece.slices] += 1
    assert (covered == 1).all()
