"""The `recaption` command. One file a command, which parses and prints and nothing more."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from recaption import __version__
from recaption.cli import restore, rewrite, status
from recaption.cli.console import logging_to_stderr
from recaption.cli.flags import Parser
from recaption.errors import RecaptionError
from recaption.worker.report import ExitCode
from recaption.worker.stop import Stop, Stopped

__all__ = ["main"]

logger = logging.getLogger("recaption")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A caption may not fit the locale's encoding.
    stop = Stop()
    with stop.on_signals(), logging_to_stderr():
        try:
            args = _parser().parse_args(argv)
            code: int = args.command(args, stop)
            sys.stdout.flush()
        except RecaptionError as error:
            logger.error("%s", error)
            return ExitCode.BAD_INPUT
        except Stopped:
            logger.info("stopped")
            return ExitCode.WORK_REMAINS
        except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return ExitCode.FAULT
    return code


def _parser() -> Parser:
    parser = Parser(prog="recaption", description="Rewrite the captions of a data set with a quantized LLM.")
    parser.add_argument("--version", action="version", version=f"recaption {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"rewrite": rewrite, "status": status, "restore": restore}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.usage = "%(prog)s --data_path DIR|FILE [options]"
        command.set_defaults(command=module.run)
        module.add_flags(command)
    return parser
