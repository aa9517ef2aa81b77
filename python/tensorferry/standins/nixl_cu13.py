"""The name of NIXL's build for CUDA 13, which some programs import directly."""

from nixl._alias import alias

alias(__name__)
