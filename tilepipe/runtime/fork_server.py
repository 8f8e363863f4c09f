"""The command's fork server imports this, and so loads what every worker needs."""

from importlib import import_module

from tilepipe.runtime import head_start

head_start.take_over_process()
head_start.import_dask_array()
import_module("tilepipe.runtime.credentials")
import_module("tilepipe.runtime.nodes")
import_module("tilepipe.runtime.tasks")
import_module("distributed.versions").get_versions()  # slow only once, and each worker reports them
