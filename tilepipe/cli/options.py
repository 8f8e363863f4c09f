"""Options that several commands share. The library checks their values."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a whole number, or several with commas between.") from None


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _set_debug(context: click.Context, parameter: click.Parameter, is_on: bool) -> None:
    if is_on:
        logging.getLogger("tilepipe").setLevel(logging.DEBUG)


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_set_debug, help="Show tracebacks and the workers' logs."
)
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print errors only.")
backend_option = click.option(
    "--backend", default="auto", metavar="auto|cuda|cpu", help="auto takes CUDA where it works; cuda never falls back."
)
image_options = options(
    click.option("--axes", metavar="LETTERS", help="Name the input's axes, as in zyx or yxc."),
    click.option("--series", type=int, metavar="N", help="Pick an image of a TIFF that holds several."),
    click.option("--level", type=int, default=0, metavar="N", help="Pick a pyramid level; 0 is the finest."),
    click.option("--array", metavar="NAME", help="Pick an image of a Zarr group."),
)
