#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "platform/copy_entry.h"
#include "platform/exported_memory.h"

// All that the rest of the library knows of CUDA. Every call may come from any thread, and leaves that thread's
// CUDA context and other threads' graph captures alone.
namespace tensorferry::detail {

// Device numbers differ between processes; this does not.
using GpuUuid = std::array<uint8_t, 16>;

// A cudaMalloc allocation, or one mapped chunk of virtual memory.
struct VramAllocation {
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t id = 0;  // CUDA's buffer id, which is new for each allocation and each mapping of a chunk.

  bool is_in_place() const;
};

// A point in a stream.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;

  // Throws if the stream failed.
  virtual bool reached() const = 0;

  // Events with the same value are reached in the order they were made.
  virtual uintptr_t stream() const = 0;
};

struct GpuKernel {
  void* function = nullptr;
  unsigned most_threads = 0;
  bool starts_early = false;  // It may be launched before its predecessor has ended, and waits for that itself.
};

// Launches on the application's streams, and keeps the launches in order when the stream changes. One thread at a time.
class GpuLauncher {
 public:
  virtual ~GpuLauncher() = default;

  // From sm_90 on, the kernel starts early and must wait for the one before it with griddepcontrol.wait.
  virtual GpuKernel load(const void* image, const char* name) = 0;
  virtual void launch(const GpuKernel& kernel, unsigned blocks, unsigned threads, const void* argument,
                      uintptr_t stream) = 0;

  // Waits for the launches so far, unless they were captured.
  virtual void wait() = 0;
  // Names the graph capture that the stream is in, if any. No other capture in this process has that number.
  virtual std::optional<uint64_t> capture_of(uintptr_t stream) const = 0;
  // For a stream in a capture. Each replay calls the function as it starts, and no kernel waits for that. The function
  // runs on the driver's thread, and must make no CUDA call.
  virtual void call_at_each_replay(uintptr_t stream, void (*function)(void*), void* argument) = 0;

  // Whether this is the GPU's own VRAM, or DRAM that is pinned for it.
  virtual bool reaches(const void* address) const = 0;
};

// One GPU and the library's high-priority stream on it. Lives as long as the process.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual const GpuUuid& uuid() const = 0;
  virtual unsigned sm_count() const = 0;
  virtual uintptr_t stream() const = 0;

  // As sysfs spells it.
  virtual std::string pci_address() const = 0;

  // For another library's CUDA calls: runs them in this GPU's context, apart from any graph capture.
  virtual void within_context(const std::function<void()>& calls) = 0;

  // The driver starts a thread at a context's first stream callback. This makes it do so now, or throws.
  virtual void start_callback_thread() = 0;

  // Neither is ever freed, because that synchronises the device. The VRAM can be exported as one chunk.
  virtual std::byte* allocate_pinned(size_t length) = 0;
  virtual uint64_t allocate_vram(size_t length) = 0;
  virtual size_t free_vram() = 0;

  // These three queue work on the stream.
  virtual void launch_copy(const CopyList& list, unsigned sms) = 0;
  virtual void copy_with_engine(uint64_t destination, uint64_t source, uint64_t length) = 0;
  virtual std::unique_ptr<GpuEvent> mark() = 0;

  // Lets this GPU's kernels touch an allocation on another GPU of this process, or throws the reason why they cannot.
  // It leaves the rights of memory pools and chunks as their allocator has set them.
  virtual void enable_access(Gpu& owner, uint64_t address) = 0;

  // Whether its kernels can touch the address now. DRAM may be pinned for another GPU alone.
  virtual bool reaches(uint64_t address) const = 0;

  // Throws ErrorCode::Stale if the address has no VRAM of this GPU.
  virtual VramAllocation allocation_at(uint64_t address) = 0;

  // The step that starts at `from`, of the steps that hand over [address, address + length).
  virtual ExportedMemory export_memory(uint64_t address, uint64_t length, uint64_t from, HandleForms forms) = 0;
  virtual std::unique_ptr<ImportedMemory> import_memory(const ExportedMemory& first_step) = 0;

  // One chunk, whose address is its shift(). It lasts as long as any process maps it, and has a fabric handle
  // where that is permitted.
  virtual std::unique_ptr<ImportedMemory> allocate_shareable(uint64_t length) = 0;
  // The same, for a NIC to register and for no other process to map.
  virtual std::unique_ptr<ImportedMemory> allocate_for_nic(uint64_t length) = 0;

  virtual std::unique_ptr<GpuLauncher> make_launcher() = 0;
};

struct GpuPlacement {
  Gpu* gpu = nullptr;  // Set for VRAM and for pinned DRAM.
  bool vram = false;
};

// Never initialises CUDA: a process that has not done so has no VRAM.
GpuPlacement locate_on_gpu(uint64_t address, uint64_t length);

// For an address that locate_on_gpu() has found to be VRAM: the id of what is there now, or 0. About 0.1 us.
uint64_t vram_allocation_id(uint64_t address);

inline bool VramAllocation::is_in_place() const { return vram_allocation_id(begin) == id; }

// These two load and initialise CUDA. The first gives the device of the thread's context, else 0, else nothing.
std::optional<int> default_gpu();
Gpu& start_gpu(int ordinal);

// A GPU that locate_on_gpu() has returned in this process, or null.
Gpu* find_gpu(const GpuUuid& uuid);

// Marks the present end of an application's stream. The default streams belong to the thread's current context, or
// else to `fallback`.
std::unique_ptr<GpuEvent> mark_application_stream(uintptr_t stream, Gpu* fallback);

bool has_loaded_cuda();
bool built_with_cuda();

}  // namespace tensorferry::detail
