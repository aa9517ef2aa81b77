"""From a plan to its manifests. The Kustomize tree in deploy/ is written from the same base and components."""

from __future__ import annotations

from tensorferry._recipe import dynamo, placement, sglang, wide
from tensorferry._recipe.base import base
from tensorferry._recipe.components import Component, Manifest, compose, merge
from tensorferry._recipe.plan import Plan
from tensorferry._recipe.providers import PROVIDERS
from tensorferry._recipe.yaml_text import Quoted


def components(plan: Plan) -> list[Component]:
    provider, chosen = PROVIDERS[plan.provider], []
    if plan.placement == placement.COLOCATED:
        chosen.append(placement.colocated(plan))
    elif provider.devices:
        chosen += filter(None, [provider.rdma, provider.devices(plan)])
    if plan.placement == "spread":
        chosen.append(placement.spread(plan))
    return [*chosen, provider.nodes] if provider.nodes else chosen


def manifests(plan: Plan) -> list[Manifest]:
    result = compose(base(plan), components(plan))
    if plan.engine == "sglang":
        result = sglang.in_place_of_vllm(plan, result)
    if plan.nodes:
        result = wide.as_groups(plan, result)
    if plan.form == "dynamo":
        result = dynamo.as_graph(plan, result)
    if plan.namespace:
        result = [merge(each, {"metadata": {"namespace": Quoted(plan.namespace)}}) for each in result]
    return result
