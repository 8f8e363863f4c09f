import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codecs.strided import ITEM_TYPES, layouts, random_bits, shapes
from tilepipe.backends.cuda.codecs.chunks import chunk_kernel, copy, cut, fill, paste

more = settings(max_examples=3 * settings().max_examples)
item_types = st.sampled_from(ITEM_TYPES)


def chunks_of(grid, chunk_shape):
    counts = [size // side for size, side in zip(grid.shape, chunk_shape, strict=True)]
    boxes = (
        tuple(slice(at * side, (at + 1) * side) for at, side in zip(place, chunk_shape, strict=True))
        for place in np.ndindex(*counts)
    )
    return np.array([np.frombuffer(grid[box].tobytes(), "u1") for box in boxes])


@st.composite
def grids(draw):
    """A chunk's shape, and the counts."""
    chunk_shape = draw(shapes(most_items=3000))
    split = draw(st.sets(st.integers(0, len(chunk_shape)), max_size=3))
    return chunk_shape, tuple(draw(st.integers(2, 3)) if axis in split else 1 for axis in range(len(chunk_shape)))


@more
@given(st.data(), shapes(), item_types)
def test_a_copy_changes_just_its_target(runner, data, shape, dtype):
    source, target = data.draw(layouts(shape)), data.draw(layouts(shape))
    pixels, expected = random_bits(source.whole, dtype), random_bits(target.whole, dtype, 1)
    actual = runner.upload(expected)
    copy(runner, source.view(runner.upload(pixels)), target.view(actual))
    target.view(expected)[...] = source.view(pixels)
    assert np.array_equal(runner.download(actual), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 1), (1, 300, 1), (1, 1, 3), (5, 1, 3)])
def test_a_source_may_be_broadcast(runner, shape):
    pixels, target = random_bits(shape, "u2"), runner.empty((5, 300, 3), "i2")
    copy(runner, np.broadcast_to(runner.upload(pixels), target.shape), target)
    assert np.array_equal(runner.download(target).view("u2"), np.broadcast_to(pixels, target.shape))


@given(st.data(), shapes(), st.sampled_from([np.True_, np.int16(-2), np.float32(-0.0), np.uint64(2**64 - 3)]))
def test_a_fill_changes_just_its_target(runner, data, shape, value):
    layout = data.draw(layouts(shape))
    expected = np.full(layout.whole, 0 if value.dtype == bool else 7, value.dtype)
    actual = runner.upload(expected)
    fill(runner, layout.view(actual), value.item())
    layout.view(expected)[...] = value
    assert runner.download(actual).tobytes() == expected.tobytes()


@more
@given(st.data(), grids(), item_types, st.booleans(), st.sampled_from([0, 48]))
def test_any_box_is_pasted(runner, data, grid, dtype, swaps, spare):
    chunk_shape, counts = grid
    whole = random_bits([count * side for count, side in zip(counts, chunk_shape, strict=True)], dtype)
    box = []
    for size in whole.shape:
        first, last = sorted(data.draw(st.just((0, size - 1)) | st.tuples(*[st.integers(0, size - 1)] * 2)))
        box.append(slice(first, last + 1))
    chunks, wanted = chunks_of(whole, chunk_shape), whole[(*box, ...)]
    chunks = runner.upload(np.pad(chunks, ((0, 0), (0, -chunks.shape[1] % 16 + spare))))
    layout = data.draw(layouts(wanted.shape))
    expected = random_bits(layout.whole, dtype, 1)
    actual = runner.upload(expected)
    paste(runner, chunks, chunk_shape, counts, tuple(each.start for each in box), layout.view(actual), swaps=swaps)
    layout.view(expected)[...] = wanted.byteswap() if swaps else wanted
    assert np.array_equal(runner.download(actual), expected)


@more
@given(st.data(), grids(), item_types, st.sampled_from([0, 0.001, 1]))
def test_pixels_are_cut_into_padded_chunks(runner, data, grid, dtype, density):
    chunk_shape, counts = grid
    lacks = [data.draw(st.just(0) | st.integers(0, side - 1)) for side in chunk_shape]
    shape = tuple(count * side - lack for count, side, lack in zip(counts, chunk_shape, lacks, strict=True))
    layout, value = data.draw(layouts(shape)), random_bits((), dtype, 2)[()]
    pixels = np.where(np.random.default_rng(0).random(layout.whole) < density, random_bits(layout.whole, dtype), value)
    chunks, is_blank = cut(runner, layout.view(runner.upload(pixels)), chunk_shape, value)
    whole = np.full([size + lack for size, lack in zip(shape, lacks, strict=True)], value)
    whole[tuple(map(slice, shape))] = layout.view(pixels)
    expected = chunks_of(whole, chunk_shape)
    assert np.array_equal(runner.download(chunks), expected)
    assert np.array_equal(runner.download(is_blank), (expected.view(dtype) == value).all(axis=1))


def differenced_chunks(pixels, chunk_shape, axis):
    whole = np.pad(pixels, [(0, -size % side) for size, side in zip(pixels.shape, chunk_shape, strict=True)])
    chunks = chunks_of(whole, chunk_shape).view(pixels.dtype).reshape(-1, *chunk_shape)
    return np.diff(chunks, axis=axis + 1, prepend=pixels.dtype.type(0)).reshape(len(chunks), -1).view("u1")


@more
@given(st.data(), grids().filter(lambda grid: grid[0]), item_types, st.sampled_from([0.001, 1]))
def test_padded_chunks_are_differenced_along_any_axis(runner, data, grid, dtype, density):
    chunk_shape, counts = grid
    lacks = [data.draw(st.just(0) | st.integers(0, side - 1)) for side in chunk_shape]
    shape = tuple(count * side - lack for count, side, lack in zip(counts, chunk_shape, lacks, strict=True))
    layout, axis = data.draw(layouts(shape)), data.draw(st.integers(0, len(shape) - 1))
    pixels = random_bits(layout.whole, dtype) * (np.random.default_rng(0).random(layout.whole) < density)
    chunks, is_blank = cut(runner, layout.view(runner.upload(pixels)), chunk_shape, pixels.dtype.type(0), axis)
    expected = differenced_chunks(layout.view(pixels), chunk_shape, axis)
    assert np.array_equal(runner.download(chunks), expected)
    assert np.array_equal(runner.download(is_blank), ~expected.any(axis=1))


@pytest.mark.parametrize("width", [1, 47, 48, 49, 96, 700])
@pytest.mark.parametrize(("samples", "in_chunk"), [(1, 1), (3, 3), (3, 1), (3, 4), (40, 40)])
def test_each_row_of_a_chunk_is_differenced_by_itself(runner, width, samples, in_chunk):
    """Whichever axes are contiguous, and so are walked as one."""
    pixels, chunk_shape = random_bits((2, 20, width, samples), "u2"), (1, 16, 48, in_chunk)
    chunks, _ = cut(runner, runner.upload(pixels), chunk_shape, np.uint16(0), 2)
    assert np.array_equal(runner.download(chunks), differenced_chunks(pixels, chunk_shape, 2))


@pytest.mark.parametrize("chunk_shape", [(32, 48, 3), (32, 48, 1), (7, 200, 3), (90, 1, 1)])
@pytest.mark.parametrize("is_planar", [False, True])
def test_samples_survive_a_round_trip(runner, chunk_shape, is_planar):
    pixels, target = random_bits((90, 200, 3), "u1"), runner.empty((50, 170, 3))
    source = runner.upload(pixels.transpose(2, 0, 1)).transpose(1, 2, 0) if is_planar else runner.upload(pixels)
    counts = tuple(math.ceil(size / side) for size, side in zip(pixels.shape, chunk_shape, strict=True))
    paste(
        runner, cut(runner, source, chunk_shape, np.uint8(0))[0], chunk_shape, counts, (31, 9, 0), target, swaps=False
    )
    assert np.array_equal(runner.download(target), pixels[31:81, 9:179])


@pytest.mark.parametrize(("value", "other"), [(0.0, -0.0), (math.nan, -math.nan)])
def test_one_item_of_other_bits_anywhere_is_content(runner, value, other):
    places = [0, 31, 255, 256, 8191, 8192, 20_000]
    pixels = np.full((len(places) + 1, 20_001), value, "f4")
    pixels[range(len(places)), places] = other
    _, is_blank = cut(runner, runner.upload(pixels), (1, 20_001), np.float32(value))
    assert runner.download(is_blank).tolist() == [False] * len(places) + [True]


def test_nothing_is_moved_for_an_empty_array(runner):
    whole = runner.upload(np.ones((4, 5), "u1"))
    copy(runner, runner.empty((0, 5)), whole[:0])
    fill(runner, whole[:, :0], 9)
    assert cut(runner, whole[:0], (2, 2), np.uint8(0))[0].shape == (0, 4)
    assert (runner.download(whole) == 1).all()


def test_what_does_not_fit_is_refused(runner):
    chunks, target = runner.empty((4, 16)), runner.empty((5, 5))
    with pytest.raises(ValueError, match="cannot copy"):
        copy(runner, chunks, target)
    with pytest.raises(ValueError, match="padded with 0, not 7"):
        cut(runner, target, (4, 4), np.uint8(7), 1)
    with pytest.raises(ValueError, match="not within"):
        paste(runner, chunks, (4, 4), (2, 2), (0, 4), target, swaps=False)
    with pytest.raises(ValueError, match="do not hold"):
        paste(runner, chunks, (4, 5), (2, 2), (0, 0), target, swaps=False)


@pytest.mark.parametrize("item_bytes", [1, 2, 4, 8])
def test_it_compiles(assert_compiles, item_bytes):
    for name in "fill", "paste", "cut", "cut_differences", "find_content":
        assert_compiles(chunk_kernel(name, item_bytes))
