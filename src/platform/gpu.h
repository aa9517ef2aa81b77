#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "platform/copy_entry.h"
#include "platform/exported_memory.h"

// All that the rest of the library knows of CUDA. Every call may come from any thread, and leaves that thread's
// CUDA context and other threads' graph captures alone.
namespace tensorferry::detail {

// Device numbers differ between processes; this does not.
using GpuUuid = std::array<uint8_t, 16>;

// A point in a stream.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;

  // Throws if the stream failed.
  virtual bool reached() const = 0;

  // Events with the same value are reached in the order they were made.
  virtual uintptr_t stream() const = 0;
};

// One GPU and the library's high-priority stream on it. Lives as long as the process.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual const GpuUuid& uuid() const = 0;
  virtual unsigned sm_count() const = 0;

  // Never freed, because freeing pinned memory synchronises the device.
  virtual std::byte* allocate_pinned(size_t length) = 0;

  // These three queue work on the stream.
  virtual void launch_copy(const CopyList& list, unsigned sms) = 0;
  virtual void copy_with_engine(uint64_t destination, uint64_t source, uint64_t length) = 0;
  virtual std::unique_ptr<GpuEvent> mark() = 0;

  // Lets this GPU's kernels touch a range on another GPU of this process, or throws the reason why they cannot.
  virtual void enable_access(Gpu& owner, uint64_t address, uint64_t length) = 0;

  // The step that starts at `from`, of the steps that hand over [address, address + length).
  virtual ExportedMemory export_memory(uint64_t address, uint64_t length, uint64_t from) = 0;
  virtual std::unique_ptr<ImportedMemory> import_memory(const ExportedMemory& first_step) = 0;
};

struct GpuPlacement {
  Gpu* gpu = nullptr;  // Set for VRAM and for pinned DRAM.
  bool vram = false;
};

// Never initialises CUDA: a process that has not done so has no VRAM.
GpuPlacement locate_on_gpu(uint64_t address, uint64_t length);

// A GPU that locate_on_gpu() has returned in this process, or null.
Gpu* find_gpu(const GpuUuid& uuid);

// Marks the present end of an application's stream. The default streams belong to the thread's current context, or
// else to `fallback`.
std::unique_ptr<GpuEvent> mark_application_stream(uintptr_t stream, Gpu* fallback);

bool built_with_cuda();

}  // namespace tensorferry::detail
