"""All the filters that have a name."""

from tilepipe.graph.composites import morphology, smoothing, terrain  # noqa: F401  # which declare them
from tilepipe.graph.composites.composite import COMPOSITES
from tilepipe.ops.built_in import Declared
from tilepipe.ops.catalogue import BUILT_IN

FILTERS: dict[str, type[Declared]] = {**BUILT_IN, **COMPOSITES}
PARAMETERS = {name: declared.parameter for name, declared in FILTERS.items()}
