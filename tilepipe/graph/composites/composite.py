"""How such a filter is declared."""

from abc import ABC, abstractmethod

from tilepipe.graph.builder import Value
from tilepipe.graph.frames import Frame
from tilepipe.graph.step_work import StepWork
from tilepipe.ops.built_in import Declared

COMPOSITES: dict[str, type["Composite"]] = {}


class Composite(Declared, ABC):
    """Its operations have their own twins and their own rules for metadata."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            COMPOSITES[cls.name] = cls

    @abstractmethod
    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        """In its own type: `step` asks for none. A `frame` is the one that its parameters name."""
