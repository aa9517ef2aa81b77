#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "moe/protocol/command.h"
#include "moe/protocol/exposure.h"
#include "moe/protocol/placement.h"
#include "moe/protocol/summary.h"
#include "platform/exported_memory.h"
#include "tensorferry/moe/exchange.h"

namespace tensorferry::detail::moe {

using tensorferry::moe::Stream;

// Memory that a back end's phases can touch, until this is destroyed.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual std::byte* data() const = 0;
};

class ShareableBuffer : public Buffer {
 public:
  virtual ShareableHandle share(HandleForms forms) const = 0;
};

// Runs the protocol on a GPU or on the CPU. Its buffers may be made on any thread; the rest takes one at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<ShareableBuffer> allocate(uint64_t bytes) = 0;
  virtual std::unique_ptr<Buffer> map(ShareableHandle handle, uint64_t bytes) = 0;
  virtual std::unique_ptr<Buffer> allocate_for_nic(uint64_t bytes) { return allocate(bytes); }
  // Memory that the host can touch too.
  virtual std::unique_ptr<Buffer> allocate_on_host(uint64_t bytes) = 0;
  // Between a buffer and the host's memory, at once and in no stream's order.
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;

  virtual bool reaches(const void* address) const = 0;
  // Names the graph capture that the stream is in, if any.
  virtual std::optional<uint64_t> capture_of(Stream stream) const = 0;
  bool is_capturing(Stream stream) const { return capture_of(stream).has_value(); }
  // As GpuLauncher's.
  virtual void call_at_each_replay(Stream /*stream*/, void (* /*function*/)(void*), void* /*argument*/) {}
  // For when the application names none.
  virtual Stream own_stream() const = 0;

  virtual void send(const Dispatch& phase, Stream stream) = 0;
  virtual void receive(const Dispatch& phase, Stream stream) = 0;
  virtual void send(const Combine& phase, Stream stream) = 0;
  virtual void receive(const Combine& phase, Stream stream) = 0;
  // These do nothing and give false where the two phases are better run one after the other.
  virtual bool run_as_one(const WholeCall<Dispatch>& /*call*/, Stream /*stream*/) { return false; }
  virtual bool run_as_one(const WholeCall<Combine>& /*call*/, Stream /*stream*/) { return false; }
  virtual void run(const Command& command, Stream stream) = 0;
  virtual void run(const Reclaim& reclaim, Stream stream) = 0;
  virtual void run(const SlotLookup& lookup, Stream stream) = 0;
  virtual void run(const TableWrite& write, Stream stream) = 0;
  virtual void run(const LoadRead& read, Stream stream) = 0;
  virtual void run(const Summary& summary, Stream stream) = 0;

  // Waits for the calls so far.
  virtual void wait() = 0;
  // Waits for what is on the stream, and can be interrupted.
  virtual void drain(Stream stream) = 0;

  // For memory that graphs may use as long as the exchange is open. One thread at a time.
  std::byte* keep(std::unique_ptr<Buffer> buffer) { return kept_.emplace_back(std::move(buffer))->data(); }

 private:
  std::vector<std::unique_ptr<Buffer>> kept_;
};

std::unique_ptr<Backend> make_cpu_backend(unsigned threads);
std::unique_ptr<Backend> make_gpu_backend(int device, unsigned sm_budget, bool early_start);

}  // namespace tensorferry::detail::moe
