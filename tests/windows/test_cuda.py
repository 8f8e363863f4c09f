"""Users' CUDA functions, and the compiling of generated kernels, which needs no GPU."""

import numpy as np
import pytest

from tests import oracle
from tests.backends.devices import DEVICES, H100, T4
from tests.backends.hasty import optimising
from tests.helpers import ROOT, TYPES, noise, steps_of
from tests.windows import fields, functions
from tilepipe import RequestError, process, window_filter
from tilepipe.backends.cuda.scan_variants import box_scan_variant, row_scan_variants, scan_variant
from tilepipe.backends.cuda.stencil_variants import chords_variant, stencil_variant
from tilepipe.backends.programs.lowering import stages_of
from tilepipe.backends.programs.stages import Chords, Scan
from tilepipe.graph.recipes import Recipe
from tilepipe.ops.catalogue import BUILT_IN
from tilepipe.options import JobOptions
from tilepipe.planner.job import make_job
from tilepipe.planner.plan import make_plan
from tilepipe.planner.resources import Resources

DARKER = f"{ROOT / 'pipelines' / 'census.cu'}:darker"


def variants_of(step, device):
    stages = stages_of(step.program, "cuda")
    yield from (
        chords_variant(each, step.program.source_type, device) for each in stages.fields if isinstance(each, Chords)
    )
    kernels = stages.kernels
    while kernels:
        kernel, *kernels = kernels
        if not isinstance(kernel, Scan):
            yield stencil_variant(kernel, device)
        elif kernel.turns and (both := box_scan_variant(kernel, kernels[0], device)):
            kernels.pop(0)
            yield both
        elif kernel.turns and (pair := row_scan_variants(kernel, kernels[0], device)):
            kernels.pop(0)
            yield from pair
        else:
            yield from map(scan_variant, [kernel, kernels.pop(0)] if kernel.turns else [kernel])


def assert_compiles(spec, dtype, device, nodata=None):
    (step,) = steps_of(spec, np.dtype(dtype), nodata)
    with optimising(device == H100) as compiler:
        for variant in variants_of(step, device):
            assert variant.shared_bytes <= device.shared_bytes
            assert compiler.cubin_for(variant, device.architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("function", functions.ALL)
def test_traced_functions_compile(function):
    assert_compiles({"filter": function, "size": 5}, "f4", H100)


@pytest.mark.parametrize("function", [fields.entropy, fields.kuwahara, fields.modal_class, fields.sigma_clipped_mean])
def test_branches_and_counts_compile(function):
    assert_compiles({"filter": lambda window: function(window.ravel()), "size": 5}, "u1", T4)


@pytest.mark.parametrize(
    "spec",
    [
        {"filter": "min", "size": 51, "footprint": "disk"},
        {"filter": "mean", "size": 511},
        {"filter": fields.minority, "size": 15},
    ],
    ids=["chords", "wide box", "lists"],
)
@pytest.mark.parametrize("device", [T4, H100], ids=lambda device: device.name)
def test_the_kernels_for_large_windows_compile(spec, device):
    assert_compiles(spec, "f4", device)


def test_a_dry_run_compiles_a_cuda_function(small_tiff, tmp_path):
    pytest.importorskip("tilepipe.backends.cuda.compiler", reason="NVRTC's bindings are not installed")
    (path := tmp_path / "f.cu").write_text("__device__ Pixel f(const Window& window) { return gian; }")
    job = make_job(
        small_tiff, tmp_path / "o.zarr", Recipe({"filter": f"{path}:f", "size": 3}), JobOptions(dry_run=True)
    )
    with pytest.raises(RequestError, match="gian"):
        make_plan([job], [Resources("cuda", H100.name, H100, 0, 2, 2**34)])


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_built_in_filters_compile(device):
    for name in (name for name, each in BUILT_IN.items() if each.parameter is None and name != "median"):
        assert_compiles({"filter": name, "size": 101}, "f4", device)
    assert_compiles({"filter": "gaussian", "sigma": (1, 2, 100)}, "u2", device, nodata=0)
    assert_compiles({"filter": DARKER, "size": 9, "footprint": "disk", "args": {"margin": np.inf}}, "f8", device)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_compiles(dtype):
    assert_compiles({"filter": "max", "size": 3}, dtype, T4, nodata=0)
    assert_compiles({"filter": "range", "size": (2, 5, 5)}, dtype, T4)


def test_a_compiler_error_shows_the_users_line(tmp_path):
    path = tmp_path / 'my "odd" name.cu'
    path.write_text("__device__ Pixel f(const Window& window) {\n  return window(0, 0) * gian;\n}")
    with pytest.raises(RequestError, match=r'(?s)my "odd" name.cu\(2\): error.*gian.*return window\(0, 0\)'):
        assert_compiles({"filter": f"{path}:f", "size": 3, "args": {"gain": 2}}, "u2", H100)


@pytest.mark.parametrize("arguments", [{"margin": "1; int x"}, {"margin; int x": 1}, {"margin": 2**70}])
def test_only_names_and_numbers_reach_the_source(arguments):
    with pytest.raises(RequestError, match=r"no name in CUDA|only numbers"):
        window_filter(np.zeros((3, 3)), DARKER, 3, args=arguments)


def test_the_cpu_refuses_a_cuda_function(small_tiff, tmp_path):
    message = r"census.cu:darker is CUDA code, which the cpu back end"
    with pytest.raises(RequestError, match=message):
        process(small_tiff, tmp_path / "out.zarr", {"filter": DARKER, "size": 3}, backend="cpu")
    with pytest.raises(RequestError, match=message):
        window_filter(np.zeros((3, 3)), DARKER, 3, backend="cpu")
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("footprint", [np.ones((5, 7), bool), np.eye(5, dtype=bool)[::-1]])
def test_a_cuda_function_agrees_with_numpy(footprint):
    def darker(window):
        return np.float32(np.sum(window < window.flat[window.size // 2] - 10)) / np.float32(np.sum(window == window))

    image = noise((40, 150), "u1")
    result = window_filter(image, DARKER, footprint=footprint, margin=10, nodata=7)
    np.testing.assert_array_equal(result, oracle.window_by_window(image, darker, footprint=footprint, nodata=7))


@pytest.mark.gpu
def test_a_cuda_function_has_its_own_pixel_outside_the_footprint():
    image, footprint = noise((40, 150), "u1"), np.array([[0, 1, 1, 1], [1, 1, 0, 1]], bool)
    result = window_filter(image, DARKER, footprint=footprint, anchor="corner", margin=0)
    windows = oracle.windows_of(image, None, footprint, "reflect", 0, 0, "corner")[0][..., footprint]
    np.testing.assert_allclose(result, np.mean(windows < image[..., None], axis=-1), 1e-6)


@pytest.mark.gpu
def test_a_cupy_array_stays_on_its_device():
    import cupy

    image = noise((300, 200), "u1") // 32
    for size in (4, 7), 31:
        result = window_filter(cupy.asarray(image)[:, 3:], functions.stability, size)
        assert isinstance(result, cupy.ndarray)
        oracle.assert_same_bits(result.get(), window_filter(image[:, 3:], functions.stability, size, backend="cpu"))
