"""Print Kubernetes manifests that serve a model with separate prefill and decode workers."""

from __future__ import annotations

import argparse
import sys

from tensorferry.cli.recipe.options import add_arguments, plan_from
from tensorferry.cli.recipe.providers import PROVIDERS
from tensorferry.cli.recipe.render import manifests
from tensorferry.cli.recipe.yaml_text import dump

__all__ = ["add_arguments", "execute"]


def execute(options: argparse.Namespace) -> None:
    plan = plan_from(options)
    if warning := PROVIDERS[plan.provider].warning:
        print(f"# {warning}")
        print(f"tensorferry: {warning}", file=sys.stderr)
    if not options.image:
        print(f"tensorferry: {plan.image} is not published; build deploy/Dockerfile and give --image", file=sys.stderr)
    sys.stdout.write(dump(manifests(plan)))
