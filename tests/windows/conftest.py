import pytest

from tilepipe.ops.calls import WindowCalls


@pytest.fixture(autouse=True)
def stays_traced(request, monkeypatch):
    """A later tier would hide a fault of the tracer or of a kernel."""
    if not request.node.get_closest_marker("untraced"):
        monkeypatch.setattr(WindowCalls, "probed", lambda calls, *_: pytest.fail(f"not traced: {calls.reason}"))
