"""Run a program, and its children, with TensorFerry in place of NIXL, NIXL EP, DeepEP and NCCL-EP."""

from __future__ import annotations

import argparse
import os
import signal

from tensorferry import _switch
from tensorferry._standin_paths import SEARCH_PATH, STANDINS
from tensorferry.cli import standin_choice
from tensorferry.testing.failure import RunFailed

__all__ = ["SEARCH_PATH", "STANDINS", "add_arguments", "execute"]

_PACKAGE = os.path.dirname(_switch.__file__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--only NAMES | --except NAMES] -- COMMAND [ARGUMENT ...]"
    standin_choice.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def _chosen(options: argparse.Namespace) -> list[str]:
    if standin_choice.is_made(options):
        return standin_choice.chosen(options)
    try:
        return _switch.parse(os.environ.get(_switch.VARIABLE, "").strip() or "all")
    except ValueError as error:
        raise RunFailed(f"{_switch.VARIABLE}: {error}", status=2) from None


def _environment_for(names: list[str]) -> dict[str, str]:
    environment = {**os.environ, _switch.VARIABLE: _switch.spell(names)}
    startup = os.path.join(_PACKAGE, "_startup")
    # An outer `tensorferry run`, such as an image's entry point, may have chosen other stand-ins.
    ours = {startup, *_switch.library_folders(_PACKAGE, list(_switch.MODULES))}
    for variable, first in (("PYTHONPATH", [startup]), ("LD_LIBRARY_PATH", _switch.library_folders(_PACKAGE, names))):
        before = environment.pop(variable, "")
        others = [folder for folder in before.split(os.pathsep) if folder not in ours] if before else []
        if first or others:
            environment[variable] = os.pathsep.join((*first, *others))
    return environment


def execute(options: argparse.Namespace) -> None:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise RunFailed("name the program to run: tensorferry run -- COMMAND", status=2)
    environment = _environment_for(_chosen(options))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The program takes this process's place, so signals and the exit status need no forwarding.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        raise RunFailed(f"cannot run {command[0]!r}: {error.strerror}", status) from None
