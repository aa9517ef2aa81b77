"""Print a Kubernetes recipe."""

import argparse

from tensorferry.cli.failure import CommandFailed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def execute(options: argparse.Namespace) -> None:
    raise CommandFailed("recipe is not built yet")
