"""The name of NIXL EP's build for CUDA 13, which would otherwise load an installed NIXL."""

from nixl_ep._alias import alias

alias(__name__)
