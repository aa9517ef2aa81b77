"""Where a pod's servers listen, so that one recipe suits IPv4, IPv6 and dual-stack clusters.

vLLM, its router and Dynamo all default to IPv4. On :: they take both families, but a kernel without IPv6 cannot open
that socket, so a shell chooses when the container starts. The pod's own address would shut out `kubectl port-forward`.
"""

from __future__ import annotations

ADDRESSES = "POD_IPS"  # The variable that the container needs.
ANY = '"$any"'
_CHOOSE = f'case "${ADDRESSES}" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; '


def command(script: str) -> list[str]:
    """The script has the address as ANY, and the container's arguments as "$@", which the shell never parses."""
    return ["sh", "-c", _CHOOSE + script, "sh"]


def ipv4_command(script: str) -> list[str]:
    """The same for servers that cannot take both families."""
    return ["sh", "-c", f"any=0.0.0.0; {script}", "sh"]


def script_of(shell_command: list[str]) -> str:
    return shell_command[2].removeprefix(_CHOOSE)
