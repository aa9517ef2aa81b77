// The fake driver's memory. VRAM has addresses that fault on the CPU; its bytes live in a hidden mapping of one
// sparse file, which other processes open through /proc.
#include "memory.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <thread>

#include "access.h"
#include "addresses.h"
#include "controls.h"
#include "fabric.h"

namespace fake_cuda {
namespace {

constexpr size_t kGranularity = size_t{2} << 20;
constexpr int kSomeDevice = -1;

std::atomic<bool> has_one_memory{false};
std::atomic<unsigned long long> last_buffer_id{0};

// What an IPC handle or an exported descriptor holds.
struct Origin {
  pid_t pid;
  int file;
  off_t offset;
  size_t size;
  int device;
  unsigned handle_types;                                                             // Of a chunk.
  std::chrono::steady_clock::time_point made_at = std::chrono::steady_clock::now();  // For when a PID is used again.

  bool operator==(const Origin&) const = default;
};

// What a fabric handle holds. The last two are the exporter's.
struct FabricOrigin {
  Origin origin;
  int domain;
  int channel;
};
static_assert(sizeof(FabricOrigin) <= sizeof(CUmemFabricHandle));

struct Storage {
  explicit Storage(const Origin& from, bool original = false) : origin(from), is_original(original) {
    const std::string path = "/proc/" + std::to_string(origin.pid) + "/fd/" + std::to_string(origin.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file >= 0) {
      bytes = static_cast<char*>(mmap(nullptr, origin.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, origin.offset));
    }
    failure = errno;
    close(file);
  }
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    if (bytes == MAP_FAILED) return;
    if (is_original && !has_one_memory) madvise(bytes, origin.size, MADV_REMOVE);
    munmap(bytes, origin.size);
  }

  Origin origin;
  bool is_original;
  char* bytes = static_cast<char*>(MAP_FAILED);
  int failure = 0;  // Why there are no bytes.
};
using StorageRef = std::shared_ptr<Storage>;

enum class Kind : uint8_t { Allocation, Import, Pool, Chunk, Pinned, Registered };

// The addresses of the others are the application's.
bool owns_addresses(Kind kind) { return kind != Kind::Chunk && kind != Kind::Registered; }

struct Range {
  Kind kind;
  size_t size;
  StorageRef storage;
  int device;
  RightsRef rights;
  unsigned opens = 1;  // Of an import.
  unsigned long long id = ++last_buffer_id;
};

struct State {
  std::shared_mutex mutex;
  std::map<uint64_t, Range> ranges;
  std::multiset<uint64_t> unguarded_lookups;  // The addresses that must not be unmapped now.
  int file = memfd_create("fake-vram", MFD_CLOEXEC);
  off_t file_size = 0;
  pid_t process = getpid();
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

StorageRef new_storage(size_t size, int device, unsigned handle_types) {
  const std::lock_guard lock(state().mutex);
  const off_t offset = state().file_size;
  state().file_size += static_cast<off_t>((size / kGranularity + 1) * kGranularity);
  if (ftruncate(state().file, state().file_size) != 0) return nullptr;
  return std::make_shared<Storage>(Origin{getpid(), state().file, offset, size, device, handle_types}, true);
}

CUresult add_range(uint64_t address, Range range) {
  if (address == reinterpret_cast<uint64_t>(MAP_FAILED)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (range.storage && range.storage->bytes == MAP_FAILED) {
    if (owns_addresses(range.kind)) free_addresses(address, range.size);
    const int cause = range.storage->failure;
    return cause == ENOMEM   ? CUDA_ERROR_OUT_OF_MEMORY
           : cause == EMFILE ? CUDA_ERROR_OPERATING_SYSTEM
                             : CUDA_ERROR_INVALID_HANDLE;
  }
  const std::lock_guard lock(state().mutex);
  return state().ranges.emplace(address, std::move(range)).second ? CUDA_SUCCESS : CUDA_ERROR_ALREADY_MAPPED;
}

CUresult remove_range(uint64_t address) {
  const std::lock_guard lock(state().mutex);
  const auto found = state().ranges.find(address);
  if (found == state().ranges.end()) return CUDA_ERROR_INVALID_VALUE;
  Range& range = found->second;
  if (--range.opens > 0) return CUDA_SUCCESS;
  if (owns_addresses(range.kind)) free_addresses(address, range.size);
  state().ranges.erase(found);
  return CUDA_SUCCESS;
}

void map_if_unified(const Storage& storage, uint64_t address, size_t size) {
  if (has_one_memory) mremap(storage.bytes, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, reinterpret_cast<void*>(address));
}

CUresult allocate_vram(CUdeviceptr* address, size_t size, Kind kind, int device, RightsRef rights) {
  *address = take_addresses(size, PROT_NONE);
  const StorageRef storage = new_storage(size, device, 0);
  map_if_unified(*storage, *address, size);
  return add_range(*address, {kind, size, storage, device, std::move(rights)});
}

// A context that opens a handle again gets the same address.
bool reopen(CUdeviceptr* address, const Origin& origin) {
  const std::lock_guard lock(state().mutex);
  for (auto& [begin, range] : state().ranges) {
    if (range.kind != Kind::Import || range.device != current_device() || range.storage->origin != origin) continue;
    ++range.opens;
    *address = begin;
    return true;
  }
  return false;
}

std::pair<const uint64_t, Range>* find_range(uint64_t address) {
  const auto after = state().ranges.upper_bound(address);
  if (after == state().ranges.begin()) return nullptr;
  auto& entry = *std::prev(after);
  return address - entry.first < entry.second.size ? &entry : nullptr;
}

template <class Visit>
CUresult with_range(uint64_t address, Visit visit) {
  const std::lock_guard lock(state().mutex);
  auto* entry = find_range(address);
  return entry != nullptr && visit(entry->first, entry->second) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The real window is far shorter, so that a soak meets it only once in hundreds of replacements.
void open_unmap_race(uint64_t address) {
  static const bool is_wanted = std::getenv("FAKE_CUDA_UNMAP_RACE") != nullptr;
  if (!is_wanted) return;
  std::unique_lock lock(state().mutex);
  const auto lookup = state().unguarded_lookups.insert(address);
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  lock.lock();
  state().unguarded_lookups.erase(lookup);
}

void crash_if_looked_up(uint64_t address, size_t size) {
  const std::shared_lock lock(state().mutex);
  const auto lookup = state().unguarded_lookups.lower_bound(address);
  if (lookup == state().unguarded_lookups.end() || *lookup - address >= size) return;
  std::fputs("fake CUDA driver: VRAM was unmapped while another thread looked it up\n", stderr);
  std::abort();
}

bool allows(const Range& range, int device, CUmemAccess_flags needed) {
  for (int each = 0; each < kDevices; ++each) {
    if ((device == each || device == kSomeDevice) && (range.rights->of(each) & needed) == needed) return true;
  }
  return false;
}

// Cuts `length` to what lies in one range.
char* reach(int device, CUmemAccess_flags needed, uint64_t address, uint64_t& length, bool reaches_pageable) {
  const auto* entry = find_range(address);
  if (entry == nullptr) return reaches_pageable ? reinterpret_cast<char*>(address) : nullptr;
  const auto& [begin, range] = *entry;
  const bool passes_for_pageable = reaches_pageable && !range.storage;
  if (!passes_for_pageable && !allows(range, device, needed)) return nullptr;
  length = std::min(length, begin + range.size - address);
  return range.storage ? range.storage->bytes + (address - begin) : reinterpret_cast<char*>(address);
}

StorageRef& from_handle(CUmemGenericAllocationHandle handle) { return *reinterpret_cast<StorageRef*>(handle); }

CUmemGenericAllocationHandle to_handle(StorageRef storage) {
  return reinterpret_cast<CUmemGenericAllocationHandle>(new StorageRef(std::move(storage)));
}

}  // namespace

bool copy_on_device(int device, uint64_t destination, uint64_t source, uint64_t length, bool reaches_pageable) {
  const std::shared_lock lock(state().mutex);
  while (length > 0) {
    uint64_t step = length;
    char* to = reach(device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, destination, step, reaches_pageable);
    const char* from = reach(device, CU_MEM_ACCESS_FLAGS_PROT_READ, source, step, reaches_pageable);
    if (to == nullptr || from == nullptr) return false;
    std::memcpy(to, from, step);
    destination += step;
    source += step;
    length -= step;
  }
  return true;
}

bool copy(uint64_t destination, uint64_t source, uint64_t length, bool reaches_pageable) {
  return copy_on_device(kSomeDevice, destination, source, length, reaches_pageable);
}

}  // namespace fake_cuda

using namespace fake_cuda;  // NOLINT(google-build-using-namespace): the entry points must be global.

void fake_cuda_unify_memory(bool unify) { has_one_memory = unify; }

size_t fake_cuda_mapped_bytes() {
  const std::shared_lock lock(state().mutex);
  size_t bytes = 0;
  for (const auto& [begin, range] : state().ranges) bytes += range.storage ? range.size : 0;
  return bytes;
}

void* fake_cuda_map_for_nic(uint64_t address, size_t length) {
  const std::shared_lock lock(state().mutex);
  const size_t page = getpagesize();
  auto* const view =
      static_cast<char*>(mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (view == MAP_FAILED) return nullptr;
  for (size_t mapped = 0; mapped < length;) {
    const auto* entry = find_range(address + mapped);
    if (entry == nullptr || !entry->second.storage) {
      munmap(view, length);
      return nullptr;
    }
    const size_t skipped = address + mapped - entry->first;
    const size_t step = std::min(length - mapped, (entry->second.size - skipped + page - 1) / page * page);
    mremap(entry->second.storage->bytes + skipped, 0, step, MREMAP_MAYMOVE | MREMAP_FIXED, view + mapped);
    mapped += step;
  }
  return view;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const int device = current_device();
  if (device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  return allocate_vram(address, size, Kind::Allocation, device, context_rights(device));
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
  CUcontext context = nullptr;
  cuStreamGetCtx(stream, &context);
  return allocate_vram(address, size, Kind::Pool, context->device, default_pool(context->device)->rights);
}

// With unified addressing, every device reaches this memory whatever the flags.
CUresult cuMemHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const uint64_t begin = take_addresses(size, PROT_READ | PROT_WRITE);
  *address = reinterpret_cast<void*>(begin);
  return add_range(begin, {Kind::Pinned, size, nullptr, current_device(), Rights::for_all()});
}

CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  const int device = current_device();
  if (device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  RightsRef rights = (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 ? Rights::for_all() : Rights::for_only(device);
  return add_range(reinterpret_cast<uint64_t>(address), {Kind::Registered, size, nullptr, device, std::move(rights)});
}

CUresult cuMemHostUnregister(void* address) { return remove_range(reinterpret_cast<uint64_t>(address)); }
CUresult cuMemFree(CUdeviceptr address) { return remove_range(address); }
CUresult cuMemFreeHost(void* address) { return remove_range(reinterpret_cast<uint64_t>(address)); }

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  open_unmap_race(address);
  return with_range(address, [&](uint64_t begin, const Range& range) {
    *base = begin;
    *size = range.size;
    return true;
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data, CUdeviceptr address) {
  if (state().process != getpid()) return CUDA_ERROR_NOT_INITIALIZED;  // A forked child may find the mutex held.
  for (unsigned i = 0; i < count && has_one_memory; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *static_cast<unsigned*>(data[i]) = CU_MEMORYTYPE_HOST;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(data[i]) = address;
  }
  with_range(address, [&](uint64_t begin, const Range& range) {
    const bool is_reachable = range.rights->of(current_device()) != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    const auto pool = reinterpret_cast<uintptr_t>(range.kind == Kind::Pool ? default_pool(range.device) : nullptr);
    for (unsigned i = 0; i < count; ++i) {
      const auto give = [&](auto value) { std::memcpy(data[i], &value, sizeof value); };
      const CUpointer_attribute asked = attributes[i];
      if (asked == CU_POINTER_ATTRIBUTE_BUFFER_ID) give(range.id);
      if (asked == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) give(range.device);
      if (asked == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) give(is_reachable ? address : 0);
      if (asked == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) give(pool);
      if (asked == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || asked == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
        give(begin);
      if (asked == CU_POINTER_ATTRIBUTE_RANGE_SIZE || asked == CU_POINTER_ATTRIBUTE_MAPPING_SIZE) give(range.size);
      if (asked == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) give(range.storage ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    }
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return with_range(address, [&](uint64_t, const Range& range) {
    if (range.kind == Kind::Allocation) std::memcpy(handle, &range.storage->origin, sizeof(Origin));
    return range.kind == Kind::Allocation;
  });
}

// Only the context that opens a handle gets access to its memory.
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  Origin origin{};
  std::memcpy(static_cast<void*>(&origin), &handle, sizeof origin);
  const int device = current_device();
  if (device < 0 || origin.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  if (!is_peer_capable(device, origin.device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if (reopen(address, origin)) return CUDA_SUCCESS;
  *address = take_addresses(origin.size, PROT_NONE);
  const auto storage = std::make_shared<Storage>(origin);
  map_if_unified(*storage, *address, origin.size);
  return add_range(*address, {Kind::Import, origin.size, storage, device, Rights::for_only(device)});
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return remove_range(address); }

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *address = take_addresses(size, PROT_NONE);
  if (*address == reinterpret_cast<uint64_t>(MAP_FAILED)) return CUDA_ERROR_OUT_OF_MEMORY;
  return size % kGranularity == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return free_addresses(address, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  unsigned types = 0;  // Several bits make no value of the enum.
  std::memcpy(&types, &properties->requestedHandleTypes, sizeof types);
  if ((types & CU_MEM_HANDLE_TYPE_FABRIC) != 0 && imex_channel() == kNone) return CUDA_ERROR_NOT_PERMITTED;
  *handle = to_handle(new_storage(size, properties->location.id, types));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete &from_handle(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  const StorageRef& storage = from_handle(handle);
  if (size != storage->origin.size) return CUDA_ERROR_INVALID_VALUE;
  map_if_unified(*storage, address, size);
  return add_range(address, {Kind::Chunk, size, storage, storage->origin.device, Rights::for_nobody()});
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  crash_if_looked_up(address, size);
  return remove_range(address);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants, size_t count) {
  const std::shared_lock lock(state().mutex);
  for (uint64_t at = address; at < address + size;) {
    const auto* entry = find_range(at);
    if (entry == nullptr || entry->second.kind != Kind::Chunk) return CUDA_ERROR_INVALID_VALUE;
    const Range& chunk = entry->second;
    if (const CUresult result = chunk.rights->grant({grants, count}, chunk.device); result != CUDA_SUCCESS)
      return result;
    at = entry->first + chunk.size;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
  return with_range(address, [&](uint64_t, const Range& range) {
    *flags = range.rights->of(location->id);
    return range.kind == Kind::Chunk;
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  open_unmap_race(reinterpret_cast<uint64_t>(address));
  return with_range(reinterpret_cast<uint64_t>(address), [&](uint64_t, const Range& range) {
    if (range.kind == Kind::Chunk) *handle = to_handle(range.storage);
    return range.kind == Kind::Chunk;
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  const Origin& origin = from_handle(handle)->origin;
  *properties = {};
  std::memcpy(&properties->requestedHandleTypes, &origin.handle_types, sizeof origin.handle_types);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* result, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long /*flags*/) {
  const Origin& origin = from_handle(handle)->origin;
  if ((origin.handle_types & type) == 0) return CUDA_ERROR_INVALID_VALUE;
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    const FabricOrigin fabric{origin, nvlink_domain(), imex_channel()};
    std::memcpy(result, &fabric, sizeof fabric);
    return CUDA_SUCCESS;
  }
  const int file = *static_cast<int*>(result) = memfd_create("fake-chunk", 0);
  return write(file, &origin, sizeof origin) == sizeof origin ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  Origin origin{};
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    FabricOrigin fabric{};
    std::memcpy(static_cast<void*>(&fabric), shared, sizeof fabric);
    if (imex_channel() != fabric.channel) return CUDA_ERROR_NOT_PERMITTED;
    if (nvlink_domain() != fabric.domain) return CUDA_ERROR_NOT_SUPPORTED;
    origin = fabric.origin;
  } else if (pread(static_cast<int>(reinterpret_cast<intptr_t>(shared)), &origin, sizeof origin, 0) != sizeof origin) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *handle = to_handle(std::make_shared<Storage>(origin));
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{80} << 30;
  if (const char* setting = std::getenv("FAKE_CUDA_FREE_MIB")) *free = std::stoull(setting) << 20;
  return CUDA_SUCCESS;
}
