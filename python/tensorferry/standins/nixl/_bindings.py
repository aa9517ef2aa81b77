"""Everything that NIXL's compiled module exports."""

from nixl._agent import nixlAgent as nixlAgent
from nixl._lists import nixlRegDList as nixlRegDList
from nixl._lists import nixlRemoteDList as nixlRemoteDList
from nixl._lists import nixlXferDList as nixlXferDList
from nixl._types import *  # noqa: F403
