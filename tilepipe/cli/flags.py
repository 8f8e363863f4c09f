"""The flags of the declared options, and those that only the command line has."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

from tilepipe.options import Option, options_of, spelling
from tilepipe.values import named_paths

Command = TypeVar("Command", bound=Callable[..., Any])


def flags(group: type, *only: str) -> Callable[[Command], Command]:
    """Their values stay text, for the options' own checks. Those that were not given are None."""

    def apply(command: Command) -> Command:
        for name, option in reversed(options_of(group).items()):
            command = _flag(name, option)(command) if name in only or not only else command
        return command

    return apply


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None and value != ()}


def _flag(keyword: str, option: Option) -> Callable[[Command], Command]:
    name = spelling(keyword).replace("_", "-")
    if option.metavar is None:
        names = f"--{name}" + f"/--no-{name}" * (option.default is None)
        return click.option(names, is_flag=True, default=None, help=option.help)
    default = f"  [default: {option.default}]" * (option.default is not None)
    return click.option(
        f"--{name}", keyword, multiple=option.check is named_paths, metavar=option.metavar, help=option.help + default
    )


def _set_debug(context: click.Context, parameter: click.Parameter, is_on: bool) -> None:
    if is_on:
        logging.getLogger("tilepipe").setLevel(logging.DEBUG)


debug_flag = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_set_debug, help="Show tracebacks and the workers' logs."
)
quiet_flag = click.option("--quiet", "-q", is_flag=True, help="Print errors only.")
report_flag = click.option("--report", metavar="FILE.json", help="Write what happened as JSON, also on failure.")
