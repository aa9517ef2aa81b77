#pragma once

#include <memory>
#include <optional>

#include "platform/cuda/driver.h"
#include "platform/exported_memory.h"

// Hands VRAM between processes. The caller has made the right context current.
namespace tensorferry::detail {

// Of a cudaMalloc allocation, or of one mapped chunk of virtual memory.
struct AddressRange {
  uint64_t begin = 0;
  uint64_t end = 0;
};

// In a memory pool it may be only part of an allocation. Another thread may be unmapping the address.
AddressRange range_at(uint64_t address);

// These two may crash in the driver if another thread unmaps the address meanwhile, and CUDA has no safe equivalent.
// Whether the memory was made with cuMemCreate and cuMemMap, as PyTorch's expandable segments are.
bool is_chunked(uint64_t address);

ExportedMemory export_vram(uint64_t address, uint64_t length, uint64_t from, HandleForms forms);

std::unique_ptr<ImportedMemory> import_vram(CUcontext context, CUdevice device, const ExportedMemory& first_step);

// With a descriptor, and also a fabric handle where that is permitted.
std::unique_ptr<ImportedMemory> allocate_chunk(CUcontext context, CUdevice device, uint64_t length);
// With a descriptor, and such that a NIC can register it.
std::unique_ptr<ImportedMemory> allocate_nic_chunk(CUcontext context, CUdevice device, uint64_t length);
// The address of a chunk with both handles that is never freed. Nothing where that is not permitted.
std::optional<uint64_t> allocate_lasting_fabric_chunk(CUcontext context, CUdevice device, uint64_t length);

}  // namespace tensorferry::detail
