"""How a built-in filter is declared: as one class, from which its name, help, checks, type and metadata follow."""

from abc import abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, ClassVar, Self

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import cast
from tilepipe.expressions.graph import Node
from tilepipe.ops.formula import Definition, Formula, Neighbourhood
from tilepipe.ops.twins import Seen, Value

DECLARED: dict[str, type["BuiltIn"]] = {}


class Meaning(Enum):
    """What a result is to its input, which decides the metadata that stays true. All but `PIXEL` are floats."""

    PIXEL = auto()  # one of the window's values, in their type
    AVERAGE = auto()
    SPREAD = auto()  # a distance between values
    SUM = auto()
    WEIGHTED_SUM = auto()  # whose weights add up to the recorded "total"
    OTHER = auto()


class Declared:
    """What users see of a filter that has a name."""

    name: str
    help: ClassVar[str]
    parameter: ClassVar[str | None] = None
    example: ClassVar[str] = ""  # of the parameter
    optional: ClassVar[tuple[str, ...]] = ()  # further parameters
    takes_lengths: ClassVar[bool] = False  # its parameters may have units and name axes, and give the window

    def __init__(self, argument: Any = None) -> None:
        self.argument = argument

    @classmethod
    def parameters(cls) -> tuple[str, ...]:
        return (*filter(None, [cls.parameter]), *cls.optional)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        for key in arguments.keys() - set(cls.parameters()):
            takes = f"; it takes {' and '.join(cls.parameters())}" * bool(cls.parameters())
            raise RequestError(f"the {cls.name} filter takes no {key!r}{takes}")
        if cls.parameter is not None and arguments.get(cls.parameter) is None:
            raise RequestError(f"the {cls.name} filter needs its {cls.parameter}, as in {cls.usage()}")
        needed = [arguments[cls.parameter]] if cls.parameter else []
        return cls(*needed, **{key: arguments[key] for key in cls.optional if arguments.get(key) is not None})

    @classmethod
    def usage(cls) -> str:
        return f"--arg {cls.parameter}={cls.example}" * bool(cls.parameter)


class BuiltIn(Declared, Definition):
    """One that a single window computes. Without `help`, users cannot name it."""

    meaning: ClassVar[Meaning]
    of_floats: ClassVar[bool] = False  # see Formula for these two
    is_nan_if_empty: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            DECLARED[cls.name] = cls

    @abstractmethod
    def graph(self, around: Neighbourhood) -> Node:
        """The value of any window but an empty one."""

    @abstractmethod
    def twin(self, seen: Seen) -> Value:
        """The same in plain NumPy, for `verify`. It must share no code with `graph`."""

    def recorded(self, around: Neighbourhood) -> dict[str, Any]:
        """The parameter, as an output's record has it."""
        return {self.parameter: self.argument} if self.parameter else {}

    def formula(self, around: Neighbourhood) -> Formula:
        is_pixel = self.meaning is Meaning.PIXEL
        value = self.graph(around) if is_pixel else cast(self.graph(around), around.float_type)
        return Formula(value, self.of_floats, is_pixel, self.is_nan_if_empty, self.recorded(around), self.twin)
