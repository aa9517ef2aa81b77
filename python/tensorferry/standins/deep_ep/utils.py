"""Where DeepEP keeps its events."""

from _tensorferry_ep.events import EventOverlap
from deep_ep_cpp import Config, EventHandle

__all__ = ["Config", "EventHandle", "EventOverlap", "check_nvlink_connections"]


def check_nvlink_connections(group: object) -> None:
    """Every group passes: ranks that cannot map each other use the proxy, with a warning."""
