"""Check this machine and try each path."""

import argparse

from tensorferry.cli.failure import CommandFailed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def execute(options: argparse.Namespace) -> None:
    raise CommandFailed("doctor is not built yet")
