"""The `tilepipe` command: its subcommands, and how errors and signals become exit statuses."""

import logging
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NoReturn

import click

from tilepipe.cli.demo import demo
from tilepipe.cli.filter import filter_command, median
from tilepipe.cli.info import info
from tilepipe.cli.options import debug_option
from tilepipe.cli.preview import preview
from tilepipe.errors import TilepipeError, first_line
from tilepipe.version import __version__

_RESEND_SECONDS = 0.1


class _Stopped(BaseException):
    """Not a KeyboardInterrupt, which click would turn into exit status 1."""

    def __init__(self, number: int) -> None:
        self.number = number


@click.group(
    commands=[median, filter_command, info, preview, demo], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="tilepipe")
@debug_option
def cli() -> None:
    """Exact window filters for TIFF and Zarr images of any size, on GPUs and CPUs."""


def main() -> NoReturn:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _stop)
    sys.unraisablehook = _stop_again
    try:
        sys.exit(cli.main(prog_name="tilepipe", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = " Put a pattern in quotes." * ("unexpected extra argument" in error.format_message())
        _fail(f"{error.format_message()}{hint} See '{context.command_path if context else 'tilepipe'} --help'.", 2)
    except TilepipeError as error:
        _fail(str(error), error.exit_status)
    except _Stopped as stopped:
        _fail(f"stopped by {signal.Signals(stopped.number).name}", 128 + stopped.number)
    except Exception as error:
        _fail(f"unexpected {type(error).__name__}: {first_line(error)}; --debug shows where", 1)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    # A second signal does not wait for the tiles under way.
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_DFL)
    raise _Stopped(number)


def _stop_again(unraisable: Any) -> None:
    """Python drops an exception that a signal raises in a finaliser or a callback of the garbage collector."""
    if not isinstance(stopped := unraisable.exc_value, _Stopped):
        sys.__unraisablehook__(unraisable)
        return
    signal.signal(stopped.number, _stop)
    timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.get_ident(), stopped.number))
    timer.daemon = True
    timer.start()


def _fail(message: str, status: int) -> NoReturn:
    if logging.getLogger("tilepipe").level == logging.DEBUG:
        traceback.print_exc()
    click.echo(f"tilepipe: {message}", err=True)
    sys.exit(status)
