"""The `tensorferry` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import tensorferry
from tensorferry.cli import demo, run
from tensorferry.cli.bench import command as bench
from tensorferry.cli.failure import CommandFailed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tensorferry", description=tensorferry.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tensorferry {tensorferry.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in (("demo", demo), ("bench", bench), ("run", run)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        options.execute(options)
    except (CommandFailed, tensorferry.Error) as error:
        print(f"tensorferry: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, CommandFailed) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
