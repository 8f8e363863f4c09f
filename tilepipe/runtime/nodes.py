"""The scheduler and the workers of a local cluster.

Dask's own serve HTTP to anyone, with logs, task names and a proxy, and no setting closes that port.
"""

from typing import Any

from distributed import Scheduler, SpecCluster, Worker

from tilepipe.runtime import head_start


class _WithoutHttp:
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class PrivateScheduler(_WithoutHttp, Scheduler):  # type: ignore[misc]
    pass


class PrivateWorker(_WithoutHttp, Worker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        head_start.is_command = True  # the process is ours, whoever started it
        head_start.resume_collection()


class PrivateCudaWorker(PrivateWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        import pynvml

        pynvml.nvmlInit()  # dask-cuda leaves that to Dask's monitor of the GPU, which is off
        super().__init__(*arguments, **options)


class WithPrivateScheduler(SpecCluster):  # type: ignore[misc]
    """A base to name after `LocalCluster`, which takes a class for its workers but none for its scheduler."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["scheduler"]["cls"] = PrivateScheduler
        super().__init__(*arguments, **options)
