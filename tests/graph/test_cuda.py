"""NVRTC needs no GPU, so the kernels of graphs are compiled wherever the tests run."""

import numpy as np
import pytest

from tests.backends.devices import H100, T4
from tests.backends.hasty import optimising
from tests.windows.test_cuda import variants_of
from tilepipe import RequestError
from tilepipe.backends.base import pointwise_stencil
from tilepipe.backends.cuda import variants
from tilepipe.backends.cuda.stencil_variants import stencil_variant
from tilepipe.geometry.windows import make_window
from tilepipe.graph.fusion import fused
from tilepipe.graph.ops import Arithmetic, Filter, Pixels
from tilepipe.graph.recipes import Recipe
from tilepipe.graph.scene import Image, Scene
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import ProgramFilter
from tilepipe.ops.rank import UPPER_MIDDLE

TEXTS = [
    "hillshade(fill(input, 4)) + aspect(input) + tri(input) + tpi(input, size=9)",
    "where((input & 8) != 0, input - rolling_ball(input, 50), majority(input, size=3, ties='own'))",
    "abs(input - mean(input, size='t=16385')) / 3",
    "median(input, size='t=16385') - median(input, size='x=16385') + max(input, size='y=16385')",
]


@pytest.mark.parametrize(("text", "device"), [*zip(TEXTS, [H100, T4, T4, H100], strict=True)], ids=range(len(TEXTS)))
def test_they_compile(text, device):
    images = {"input": Image((99, 99, 99), Pixels(np.dtype("u2"), MissingPolicy(0)))}
    scene = Scene(tuple("tyx"), images, ground=lambda: (1.0, 0.0, 0.0, -1.0))
    graph, result, _ = Recipe({"calc": text, "dtype": "uint8"}).build(scene)
    graph, found = fused(graph, [result.key]), []
    for op in graph.ops.values():
        dtypes = tuple(graph.ops[each].pixels.dtype for each in op.operands)
        if isinstance(op, Arithmetic):
            found.append(stencil_variant(pointwise_stencil(op.counting or op.program, dtypes), device))
        elif isinstance(op, Filter) and isinstance(op.step, ProgramFilter):
            found += variants_of(op.step, device)
        elif isinstance(op, Filter):
            found.append(
                variants.choose_variant(op.step.window, op.step.rule, variants.Pixels(dtypes[0], True), device)
            )
    assert found
    with optimising(False) as compiler:
        for variant in found:
            assert variant.shared_bytes <= device.shared_bytes
            assert compiler.cubin_for(variant, device.architecture).startswith(b"\x7fELF")


def test_a_card_with_little_shared_memory_refuses_the_longest_medians():
    with pytest.raises(RequestError, match="--backend cpu"):
        variants.choose_variant(
            make_window(3, (16385, 1, 1), None), UPPER_MIDDLE, variants.Pixels(np.dtype("u2"), False), T4
        )
