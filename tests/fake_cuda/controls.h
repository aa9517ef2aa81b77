#pragma once

#include <cstddef>
#include <cstdint>

// What tests and other fakes can ask of the fake driver, by linking or by name. Each call concerns its own process.
// The hardware is described by variables, which child processes inherit:
//   FAKE_CUDA_DMA_BUF=0            The GPUs cannot export VRAM as a DMA-BUF.
//   FAKE_CUDA_FREE_MIB=50          What the GPUs report as free.
//   FAKE_CUDA_IMEX_CHANNEL=0       The process has that channel. Without one it gets no fabric handle.
//   FAKE_CUDA_NVLINK_DOMAIN=1      The clique of the GPUs in a multi-node system, as the fake NVML tells too.
//   FAKE_CUDA_NO_PEER_ACCESS=0-1   These pairs of devices, separated by commas, cannot reach each other's VRAM.
//   FAKE_CUDA_UNMAP_RACE=1         As driver 580 may, it crashes if an address is unmapped during
//                                  cuMemGetAddressRange() or cuMemRetainAllocationHandle() for it. Both then take long.
extern "C" {

// The kernels launched or captured so far. Work for the copy engines does not count.
uint64_t fake_cuda_launches();
// How often a graph has called the host.
uint64_t fake_cuda_host_nodes_run();

// Of the latest MoE kernel that was launched or captured: its name, its blocks, and whether it may start before the one
// before it has ended. None really does.
const char* fake_cuda_latest_kernel();
unsigned fake_cuda_latest_blocks();
bool fake_cuda_latest_starts_early();

// How often a thread of a MoE kernel has allowed the next kernel to start early.
uint64_t fake_cuda_early_starts_allowed();
// How often one has tried a compare-and-swap, has loaded 16 bytes of a row or a message, and has prefetched a row.
uint64_t fake_cuda_swaps();
uint64_t fake_cuda_vector_loads();
uint64_t fake_cuda_row_prefetches();

// By default a kernel's blocks run one after the other, as if only one fitted on the GPU.
void fake_cuda_run_blocks_side_by_side(bool yes);

// As beside a model that fills the SMs: no kernel starts while they are held, or each waits that long for its turn.
// The copy engines carry on, unless they are behind a kernel in its stream.
void fake_cuda_hold_launches(bool hold);
void fake_cuda_delay_launches(uint64_t microseconds);

// For kernels that run as CPU code: new VRAM can be touched at its addresses, and all DRAM passes for pinned.
void fake_cuda_unify_memory(bool unify);

// The next range that this thread frees is where its later allocations lie, as is usual with the real driver.
// Otherwise the kernel places them, by whatever else the process has mapped.
void fake_cuda_reuse_next_freed_addresses();

// The allocations and chunks that this process maps, its peers' included.
size_t fake_cuda_mapped_bytes();

// Maps the pages that are under the addresses now, as a NIC's registration does. Both arguments are multiples of a
// page. Null if one of them has no VRAM. munmap() ends it.
void* fake_cuda_map_for_nic(uint64_t address, size_t length);
}
