"""Where NIXL EP keeps its events."""

from nixl_ep import EventHandle as EventHandle
from nixl_ep import EventOverlap as EventOverlap
