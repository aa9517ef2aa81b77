"""From PyTorch's process groups to nccl4py's communicators."""

from __future__ import annotations

from typing import Any


def get_nccl_comm_from_group(group: Any = None) -> Any:
    """Makes a new communicator, on the current GPU, among the ranks of the group. All of them must call this."""
    import nccl.core
    import torch.distributed

    rank, members = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
    shared = [bytes(nccl.core.get_unique_id().as_bytes) if rank == 0 else b""]
    first = 0 if group is None else torch.distributed.get_global_rank(group, 0)
    torch.distributed.broadcast_object_list(shared, src=first, group=group)
    return nccl.core.Communicator.init(members, rank, nccl.core.UniqueId.from_bytes(shared[0]))
