"""What a recipe is asked to deploy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

ROLES = ("prefill", "decode")
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


@dataclass(frozen=True)
class Plan:
    provider: str
    engine: str
    form: str
    placement: str
    name: str
    namespace: str | None
    model: str
    image: str
    gpus: dict[str, int]  # Of one worker's pod, by role.
    nodes: dict[str, int]  # Of one worker. Empty unless the experts are spread over its GPUs.
    replicas: dict[str, int]
    gpus_per_node: int
    disk_gib: int | None  # Of one pod. None if nobody knows the model's size.
    drain_seconds: int
    pair_nics: bool
    engine_arguments: Sequence[str]

    def ranks(self, role: str) -> int:
        return self.gpus[role] * self.nodes.get(role, 1)

    @property
    def colocated_pods(self) -> int:
        """As many equal pods as the workers can be shared out among."""
        return math.gcd(*self.replicas.values())

    @property
    def colocated_roles(self) -> list[str]:
        """The role of each worker in one of those pods."""
        return [role for role in ROLES for _ in range(self.replicas[role] // self.colocated_pods)]

    @property
    def colocated_gpus(self) -> int:
        return sum(self.gpus[role] for role in self.colocated_roles)
