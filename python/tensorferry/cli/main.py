"""The `tensorferry` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

import tensorferry
from tensorferry.cli import demo, run
from tensorferry.cli.bench import command as bench
from tensorferry.cli.failure import CommandFailed
from tensorferry.cli.moe import bench as moe_bench
from tensorferry.cli.moe import demo as moe_demo


def _add_command(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], name: str, module: ModuleType
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
    command.set_defaults(execute=module.execute)
    module.add_arguments(command)
    return command


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tensorferry", description=tensorferry.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tensorferry {tensorferry.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module, for_moe in (("demo", demo, moe_demo), ("bench", bench, moe_bench)):
        subjects = _add_command(commands, name, module).add_subparsers(title="instead of KV cache", metavar="[moe]")
        _add_command(subjects, "moe", for_moe)
    _add_command(commands, "run", run)
    options = parser.parse_args(arguments)
    try:
        options.execute(options)
    except (CommandFailed, tensorferry.Error) as error:
        print(f"tensorferry: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, CommandFailed) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
