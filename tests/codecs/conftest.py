import pytest

from tests.backends.hasty import optimising
from tests.codecs.host_build import HostRunner
from tilepipe.backends.cuda.codecs.runner import codec_sources


@pytest.fixture(params=["host build", "lanes backwards", pytest.param("device", marks=pytest.mark.gpu)])
def runner(request):
    if request.param != "device":
        return HostRunner(*["-DLANES_BACKWARDS"] * (request.param == "lanes backwards"))
    from tilepipe.backends.cuda.codecs.device_runner import DeviceRunner

    return DeviceRunner()


@pytest.fixture
def assert_compiles():
    """For the oldest card and a new one."""

    def check(kernel):
        for architecture in 75, 90:
            with optimising(architecture == 90) as compiler:
                cubin = compiler.cached_cubin(kernel.file, codec_sources(), architecture, kernel.definitions)
            assert kernel.name.encode() in cubin

    return check
