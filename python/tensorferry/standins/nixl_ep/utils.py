"""Where NIXL EP keeps its events."""

from _tensorferry_ep.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
