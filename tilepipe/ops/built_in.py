"""How a built-in filter is declared: as one class, from which its name, help, checks, type and metadata follow."""

from abc import abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar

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


class BuiltIn(Definition):
    help: ClassVar[str]
    meaning: ClassVar[Meaning]
    parameter: ClassVar[str | None] = None
    example: ClassVar[str] = ""  # of the parameter
    of_floats: ClassVar[bool] = False  # see Formula for these two
    is_nan_if_empty: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            DECLARED[cls.name] = cls

    def __init__(self, argument: Any = None) -> None:
        self.argument = argument

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "BuiltIn":
        for key in arguments.keys() - {cls.parameter}:
            takes = f"; it takes {cls.parameter}" * bool(cls.parameter)
            raise RequestError(f"the {cls.name} filter takes no {key!r}{takes}")
        if cls.parameter is not None and arguments.get(cls.parameter) is None:
            raise RequestError(f"the {cls.name} filter needs its {cls.parameter}, as in {cls.usage()}")
        return cls(*arguments.values())

    @classmethod
    def usage(cls) -> str:
        return f"--arg {cls.parameter}={cls.example}" * bool(cls.parameter)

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
