"""The `tilepipe` command: its subcommands, and how errors and signals become exit statuses."""

import atexit
import contextlib
import logging
import os
import sys
import traceback
from typing import NoReturn

import click

from tilepipe.cli.demo import demo
from tilepipe.cli.filter import calc, filter_command, median
from tilepipe.cli.flags import debug_flag
from tilepipe.cli.info import info
from tilepipe.cli.preview import preview
from tilepipe.cli.reports import report_misuse
from tilepipe.cli.run import run
from tilepipe.cli.signals import Stopped, abort_hooks, stop_on_signals
from tilepipe.cli.verify import verify
from tilepipe.errors import StalledError, message_of, redacted
from tilepipe.runtime import head_start
from tilepipe.version import __version__


@click.group(
    commands=[median, filter_command, calc, run, verify, info, preview, demo],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tilepipe")
@debug_flag
def cli() -> None:
    """Exact window filters for TIFF and Zarr images of any size, on GPUs and CPUs."""


def main() -> NoReturn:
    status = 1
    # The first to be registered runs last. After that, unloading the libraries would take half a second.
    atexit.register(lambda: _leave(status))
    head_start.take_over_process()
    sys.exit(status := _run())


def _leave(status: int) -> NoReturn:
    if scripts := sys.modules.get("tilepipe.ops.scripts"):
        scripts.flush_their_files()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    os._exit(status)


def _run() -> int:
    abort_hooks.append(lambda stopped: _say(str(stopped)))
    stop_on_signals()
    try:
        return int(cli.main(prog_name="tilepipe", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = " Put a pattern in quotes." * ("unexpected extra argument" in error.format_message())
        message = f"{error.format_message()}{hint} See '{context.command_path if context else 'tilepipe'} --help'."
        report_misuse(sys.argv[1:], redacted(message))
        return _fail(message, 2)
    except SystemExit as error:  # click's, for shell completion and a closed pipe
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    except StalledError as error:
        _leave(_fail(str(error), error.exit_status))  # Python would wait for the thread
    except (Exception, Stopped) as error:
        return _fail(message_of(error), getattr(error, "exit_status", 1))


def _fail(message: str, status: int) -> int:
    abort_hooks.clear()
    if logging.getLogger("tilepipe").level == logging.DEBUG:
        click.echo(redacted(traceback.format_exc()), err=True, nl=False)
    _say(message)
    return status


def _say(message: str) -> None:
    click.echo(f"tilepipe: {redacted(message)}", err=True)
