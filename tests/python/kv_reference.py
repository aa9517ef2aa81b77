"""KV caches whose expected contents come from plain NumPy indexing."""

import numpy as np

import tensorferry
from buffers import noise

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1}


def heads_of(layout):
    """Worked out here, as vLLM does it, rather than asked of the library."""
    if layout.tp_size >= layout.kv_heads:
        return [layout.tp_rank // (layout.tp_size // layout.kv_heads)]
    return np.array_split(range(layout.kv_heads), layout.tp_size)[layout.tp_rank].tolist()


def model_kv(layout, tokens, seed=1):
    """[plane, token, head, byte] of the whole model."""
    shape = (
        layout.layers * (1 if layout.mla else 2),
        tokens,
        layout.kv_heads,
        layout.head_size * ITEM_BYTES[layout.dtype],
    )
    return noise(seed, int(np.prod(shape))).reshape(shape)


def pool_with(layout, blocks, kv, block_ids, interleaved=False):
    """One rank's pool as bytes: zeros, but for its heads of `kv` in the listed blocks."""
    planes, tokens, _, head_bytes = kv.shape
    heads = heads_of(layout)
    pool = np.zeros((planes, blocks, layout.block_size, len(heads), head_bytes), np.uint8)
    positions = np.arange(tokens)
    pool[:, np.asarray(block_ids, int)[positions // layout.block_size], positions % layout.block_size] = kv[:, :, heads]
    pool = pool.swapaxes(2, 3) if layout.head_major else pool
    return np.ascontiguousarray(pool.swapaxes(0, 1) if interleaved else pool).reshape(-1)


def describe(agent, layout, address, blocks, interleaved=False):
    size = layout.block_bytes
    step, stride = (size, size * layout.planes) if interleaved else (size * blocks, size)
    return agent.kv_cache(
        layout, [tensorferry.Run(address + plane * step, size, stride, blocks) for plane in range(layout.planes)]
    )
