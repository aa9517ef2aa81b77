"""Where NIXL EP keeps Buffer."""

from nixl_ep import Buffer as Buffer
from nixl_ep import Config as Config
