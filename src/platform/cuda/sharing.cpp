#include "platform/cuda/sharing.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/fork.h"
#include "platform/nvlink_domain.h"

namespace tensorferry::detail {
namespace {

static_assert(sizeof(CUipcMemHandle) == sizeof ShareableHandle::bytes &&
              sizeof(CUmemFabricHandle) == sizeof ShareableHandle::bytes);

[[noreturn]] void fail_unallocated(uint64_t address) {
  fail(ErrorCode::InvalidArgument, "no VRAM is allocated at {:#x}", address);
}

[[noreturn]] void fail_without_fabric_handle() {
  fail({ErrorCode::Gpu, Reason::NotFabricMemory},
       "the VRAM has no fabric handle; allocate it with cuMemCreate in a process that has an IMEX channel, as vLLM's "
       "--enable-cumem-allocator and PyTorch's expandable_segments do");
}

void check_fabric(CUresult result, const char* action) {
  if (result == CUDA_ERROR_NOT_PERMITTED) {
    fail({ErrorCode::Gpu, Reason::NoImexChannel}, "cannot {}: both ends need the same IMEX channel; {}", action,
         kImexRemedy);
  }
  check_cuda(result, action);
}

// Unlike range_at(), it is never less than a cudaMalloc allocation, whose handle opens at its start.
AddressRange exported_range_at(uint64_t address) {
  CUdeviceptr begin = 0;
  size_t size = 0;
  if (cuda().cuMemGetAddressRange(&begin, &size, address) != CUDA_SUCCESS || address - begin >= size)
    fail_unallocated(address);
  return {begin, begin + size};
}

// From the handle, since the application may unmap the address meanwhile.
HandleForm form_for_chunk(CUmemGenericAllocationHandle handle, HandleForms forms) {
  CUmemAllocationProp properties{};
  check_cuda(cuda().cuMemGetAllocationPropertiesFromHandle(&properties, handle), "inspect a chunk of VRAM");
  unsigned types = 0;
  std::memcpy(&types, &properties.requestedHandleTypes, sizeof types);
  const bool has_fabric = (types & CU_MEM_HANDLE_TYPE_FABRIC) != 0;
  const bool has_fabric_alone = has_fabric && (types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0;
  if (accepts(forms, HandleForm::Descriptor) && !has_fabric_alone) return HandleForm::Descriptor;
  if (!has_fabric) fail_without_fabric_handle();
  return HandleForm::Fabric;
}

ShareableHandle export_handle(CUmemGenericAllocationHandle handle, HandleForms forms) {
  ShareableHandle shareable{form_for_chunk(handle, forms)};
  if (shareable.form == HandleForm::Fabric) {
    check_fabric(cuda().cuMemExportToShareableHandle(shareable.bytes.data(), handle, CU_MEM_HANDLE_TYPE_FABRIC, 0),
                 "export a chunk of VRAM as a fabric handle");
    return shareable;
  }
  int fd = -1;
  check_cuda(cuda().cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
             "export a chunk of VRAM as a file descriptor");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  shareable.file = UniqueFd(fd);
  return shareable;
}

ExportedMemory::Chunk export_chunk(uint64_t address, HandleForms forms) {
  const AddressRange range = exported_range_at(address);
  CUmemGenericAllocationHandle handle = 0;
  check_cuda(cuda().cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(address)), "find a chunk of VRAM");
  ExportedMemory::Chunk chunk{range.begin, range.end - range.begin, {}};
  const MaybeError failure = error_from([&] { chunk.handle = export_handle(handle, forms); });
  cuda().cuMemRelease(handle);
  if (failure) throw Error(*failure);
  return chunk;
}

CUmemGenericAllocationHandle import_chunk(const ShareableHandle& shareable) {
  CUmemGenericAllocationHandle handle = 0;
  if (shareable.form == HandleForm::Fabric) {
    auto fabric = std::bit_cast<CUmemFabricHandle>(shareable.bytes);
    check_fabric(cuda().cuMemImportFromShareableHandle(&handle, &fabric, CU_MEM_HANDLE_TYPE_FABRIC),
                 "import a chunk of the peer's VRAM by its fabric handle");
  } else {
    check_cuda(cuda().cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(intptr_t{shareable.file.get()}),
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
               "import a chunk of the peer's VRAM");
  }
  return handle;
}

[[noreturn]] void fail_without_peer_access() {
  fail({ErrorCode::Gpu, Reason::NoGpuPeerAccess}, "this GPU has no peer access to the GPU that holds the peer's VRAM");
}

class ImportedAllocation final : public ImportedMemory {
 public:
  ImportedAllocation(CUcontext context, const ExportedMemory& step) : context_(context) {
    const auto handle = std::bit_cast<CUipcMemHandle>(step.chunks.at(0).handle.bytes);
    const CUresult result = cuda().cuIpcOpenMemHandle(&address_, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) fail_without_peer_access();
    check_cuda(result, "open the peer's CUDA IPC handle (which fails if both have the same PID, in two containers)");
    set_addresses(step.begin, address_);
  }

  ~ImportedAllocation() override {
    const ContextScope scope(context_);
    cuda().cuIpcCloseMemHandle(address_);
  }

 private:
  CUcontext context_;
  CUdeviceptr address_ = 0;
};

// A NIC reads the staging buffer, which is a chunk only if it has a fabric handle.
enum class ChunkKind : uint8_t { Plain, ForNic, ForNicWithFabricHandle };

// Lays the chunks out as the owner has them, so that a piece may span several.
class ImportedChunks final : public ImportedMemory {
 public:
  ImportedChunks(CUcontext context, CUdevice device, const ExportedMemory& step)
      : context_(context), device_(device), size_(step.end - step.begin) {
    check_cuda(cuda().cuMemAddressReserve(&begin_, size_, 0, 0, 0), "reserve addresses for VRAM");
    end_ = begin_;
    set_addresses(step.begin, begin_);
  }

  ~ImportedChunks() override {
    const ContextScope scope(context_);
    CUdeviceptr address = begin_;
    for (const uint64_t length : mapped_lengths_) cuda().cuMemUnmap(std::exchange(address, address + length), length);
    cuda().cuMemAddressFree(begin_, size_);
  }

  void extend(const ExportedMemory& step) override {
    const ContextScope scope(context_);
    const CUdeviceptr first = end_;
    for (const ExportedMemory::Chunk& chunk : step.chunks) map(chunk);
    grant_access(first);
  }

  // Fills the whole range with new memory.
  void create(ChunkKind kind) {
    const bool with_fabric_handle = kind == ChunkKind::ForNicWithFabricHandle;
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    // The field is a set of bits, of which the enum names only the single ones.
    const unsigned types =
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | (with_fabric_handle ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
    std::memcpy(&properties.requestedHandleTypes, &types, sizeof types);
    properties.allocFlags.gpuDirectRDMACapable = static_cast<unsigned char>(
        kind != ChunkKind::Plain &&
        device_attribute(device_, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0);
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_;
    CUmemGenericAllocationHandle handle = 0;
    check_cuda(cuda().cuMemCreate(&handle, size_, &properties, 0),
               fmt::format("allocate {} bytes of VRAM", size_).c_str());
    append(handle, size_);
    grant_access(begin_);
  }

 private:
  void map(const ExportedMemory::Chunk& chunk) {
    if (chunk.address + shift() != end_ || chunk.length > begin_ + size_ - end_) {
      fail(ErrorCode::Refused, "the peer's chunks of VRAM do not fit together");
    }
    append(import_chunk(chunk.handle), chunk.length);
  }

  void append(CUmemGenericAllocationHandle handle, uint64_t length) {
    const CUresult result = cuda().cuMemMap(end_, length, 0, handle, 0);
    cuda().cuMemRelease(handle);  // The mapping keeps the chunk alive.
    check_cuda(result, "map a chunk of VRAM");
    mapped_lengths_.push_back(length);
    end_ += length;
  }

  void grant_access(CUdeviceptr first) const {
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device_;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    const CUresult result = cuda().cuMemSetAccess(first, end_ - first, &access, 1);
    if (result == CUDA_ERROR_INVALID_DEVICE) fail_without_peer_access();
    check_cuda(result, "give this GPU access to the VRAM");
  }

  CUcontext context_;
  CUdevice device_;
  uint64_t size_;
  CUdeviceptr begin_ = 0;
  CUdeviceptr end_ = 0;
  std::vector<uint64_t> mapped_lengths_;
};

std::unique_ptr<ImportedMemory> create_chunk(CUcontext context, CUdevice device, uint64_t length, ChunkKind kind) {
  ExportedMemory whole;
  whole.end = length;
  auto chunk = std::make_unique<ImportedChunks>(context, device, whole);
  chunk->create(kind);
  return chunk;
}

// Null if it fails. Drivers refuse with several codes, and a lasting cause such as a full GPU is reported by the
// ordinary allocation that follows.
std::unique_ptr<ImportedMemory> allocate_fabric_chunk(CUcontext context, CUdevice device, uint64_t length) {
  std::unique_ptr<ImportedMemory> chunk;
  // Without an IMEX channel the attribute may be set all the same, and only the allocation is refused.
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) != 0)
    ignore_error([&] { chunk = create_chunk(context, device, length, ChunkKind::ForNicWithFabricHandle); });
  return chunk;
}

}  // namespace

// Not by cuMemGetAddressRange(), in which driver 580 can crash while another thread unmaps the address. The range of
// a chunk is its whole reservation, and the mapping of a small allocation its whole page, so this takes what is in
// both.
AddressRange range_at(uint64_t address) {
  std::array attributes{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
  uint64_t begin = 0;
  uint64_t size = 0;
  uint64_t mapping_begin = 0;
  uint64_t mapping_size = 0;
  std::array<void*, attributes.size()> results{&begin, &size, &mapping_begin, &mapping_size};
  const CUresult result = cuda().cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(), address);
  const AddressRange range{std::max(begin, mapping_begin), std::min(begin + size, mapping_begin + mapping_size)};
  if (result != CUDA_SUCCESS || address < range.begin || address >= range.end) fail_unallocated(address);
  return range;
}

bool is_chunked(uint64_t address) {
  CUmemGenericAllocationHandle handle = 0;
  if (cuda().cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(address)) != CUDA_SUCCESS) return false;
  cuda().cuMemRelease(handle);
  return true;
}

ExportedMemory export_vram(uint64_t address, uint64_t length, uint64_t from, HandleForms forms) {
  const AddressRange first = exported_range_at(address);
  ExportedMemory step;
  step.begin = first.begin;
  step.end = exported_range_at(address + length - 1).end;
  if (is_chunked(address)) {
    step.kind = ExportedMemory::Kind::CudaChunks;
    step.next = std::max(from, step.begin);
    while (step.next < step.end && step.chunks.size() < kMaxExportedChunks) {
      const auto& chunk = step.chunks.emplace_back(export_chunk(step.next, forms));
      step.next = chunk.address + chunk.length;
    }
    return step;
  }
  if (!accepts(forms, HandleForm::Legacy)) fail_without_fabric_handle();
  if (step.end != first.end) fail(ErrorCode::Gpu, "the region spans several cudaMalloc allocations");
  CUipcMemHandle handle;
  check_cuda(cuda().cuIpcGetMemHandle(&handle, step.begin),
             "export the region (cudaMallocAsync and managed memory have no IPC handle)");
  const auto bytes = std::bit_cast<decltype(ShareableHandle::bytes)>(handle);
  step.chunks.push_back({step.begin, step.end - step.begin, {HandleForm::Legacy, {}, bytes}});
  step.kind = ExportedMemory::Kind::CudaAllocation;
  step.next = step.end;
  return step;
}

std::unique_ptr<ImportedMemory> import_vram(CUcontext context, CUdevice device, const ExportedMemory& first_step) {
  if (first_step.kind == ExportedMemory::Kind::CudaAllocation) {
    return std::make_unique<ImportedAllocation>(context, first_step);
  }
  auto chunks = std::make_unique<ImportedChunks>(context, device, first_step);
  chunks->extend(first_step);
  return chunks;
}

std::unique_ptr<ImportedMemory> allocate_chunk(CUcontext context, CUdevice device, uint64_t length) {
  auto chunk = allocate_fabric_chunk(context, device, length);
  return chunk ? std::move(chunk) : create_chunk(context, device, length, ChunkKind::Plain);
}

std::unique_ptr<ImportedMemory> allocate_nic_chunk(CUcontext context, CUdevice device, uint64_t length) {
  return create_chunk(context, device, length, ChunkKind::ForNic);
}

std::optional<uint64_t> allocate_lasting_fabric_chunk(CUcontext context, CUdevice device, uint64_t length) {
  struct Kept {
    std::mutex mutex;
    std::vector<std::unique_ptr<ImportedMemory>> chunks;
  };
  const uint64_t pages = (length + kChunkGranularity - 1) / kChunkGranularity;
  auto chunk = allocate_fabric_chunk(context, device, pages * kChunkGranularity);
  if (!chunk) return std::nullopt;
  auto& kept = per_process<Kept>();
  const std::lock_guard lock(kept.mutex);
  return kept.chunks.emplace_back(std::move(chunk))->shift();
}

}  // namespace tensorferry::detail
