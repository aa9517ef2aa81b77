#include <fcntl.h>

#include <cstring>

#include "moe/backend.h"
#include "moe/cpu/peer_syncs.h"
#include "moe/cpu/phases.h"
#include "platform/gpu.h"
#include "platform/shared_memory.h"

namespace tensorferry::detail::moe {
namespace {

class DramBuffer final : public ShareableBuffer {
 public:
  explicit DramBuffer(std::shared_ptr<SharedMemory> memory) : memory_(std::move(memory)) {}

  std::byte* data() const override { return memory_->data(); }
  ShareableHandle share(HandleForms /*forms*/) const override {
    return {HandleForm::Descriptor,
            UniqueFd(check_system(fcntl(memory_->fd(), F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"))};
  }

 private:
  std::shared_ptr<SharedMemory> memory_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(unsigned threads) : pool_(threads) {}

  std::unique_ptr<ShareableBuffer> allocate(uint64_t bytes) override {
    return std::make_unique<DramBuffer>(SharedMemory::create(bytes));
  }
  std::unique_ptr<Buffer> map(ShareableHandle handle, uint64_t bytes) override {
    return std::make_unique<DramBuffer>(SharedMemory::open(handle.file, bytes));
  }
  std::unique_ptr<Buffer> allocate_on_host(uint64_t bytes) override { return allocate(bytes); }
  void copy(void* destination, const void* source, size_t bytes) override { std::memcpy(destination, source, bytes); }

  bool reaches(const void* address) const override { return !is_vram(address); }
  std::optional<uint64_t> capture_of(Stream /*stream*/) const override { return std::nullopt; }
  Stream own_stream() const override { return 0; }

  void send(const Dispatch& phase, Stream /*stream*/) override {
    phase.repeats ? send_repeat_on_cpu(phase, pool_) : send_on_cpu(phase, pool_);
  }
  void receive(const Dispatch& phase, Stream /*stream*/) override {
    phase.repeats ? receive_repeat_on_cpu(phase, pool_) : receive_on_cpu(phase, pool_);
  }
  void send(const Combine& phase, Stream /*stream*/) override { send_on_cpu(phase, pool_); }
  void receive(const Combine& phase, Stream /*stream*/) override { receive_on_cpu(phase, pool_); }
  void run(const Command& command, Stream /*stream*/) override {
    for (uint32_t peer = 0; peer < command.group.ranks; ++peer) apply<Host>(command, peer);
  }
  void run(const Reclaim& reclaim, Stream /*stream*/) override {
    for (uint32_t slot = 0; slot < reclaim.group.slots; ++slot) {
      const Group& group = reclaim.group;
      const PeerSyncs syncs(group, [&](uint32_t peer) {
        return PeerStep<Host>{sync_for_reclaim<Host>(group, reclaim.buffers_for(peer), peer, slot)};
      });
      for (uint32_t peer = 0; peer < group.ranks; ++peer) {
        record_reclaim(group, reclaim.buffers_for(peer), peer, slot, syncs.begin()[peer].sync);
      }
    }
  }
  void run(const SlotLookup& lookup, Stream /*stream*/) override {
    RankSet live{};
    for (uint32_t rank = 0; rank < lookup.group.ranks; ++rank) {
      if (is_live<Host>(lookup.group, rank)) live = live.with(rank);
    }
    for (uint32_t choice = 0; choice < lookup.choices; ++choice) look_up<Host>(lookup, live, choice);
  }
  void run(const TableWrite& write, Stream /*stream*/) override {
    std::memcpy(write.destination, write.words.data(), write.count * sizeof(uint32_t));
  }
  void run(const LoadRead& read, Stream /*stream*/) override {
    for (uint32_t index = 0; index < read.count; ++index) copy_load(read, index);
  }
  void run(const Summary& summary, Stream /*stream*/) override {
    for (const IdCopy& copy : {summary.sent_ids, summary.received_ids}) {
      for (uint32_t index = 0; index < copy.count; ++index) copy_id(copy, index);
    }
    for (const RunningSum& sum : {summary.ranks, summary.experts}) {
      for (uint32_t group = 0, first = 0; group < sum.groups; first += padded(sum, sum.counts[group++])) {
        write_end(sum, group, first, sum.counts[group]);
      }
    }
  }
  void wait() override {}
  void drain(Stream /*stream*/) override {}

 private:
  bool is_vram(const void* address) const {
    return has_driver_ && locate_on_gpu(reinterpret_cast<uint64_t>(address), 1).vram;
  }

  bool has_driver_ = has_loaded_cuda();  // Asked once, because looking for it takes longer than a small exchange.
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(unsigned threads) { return std::make_unique<CpuBackend>(threads); }

}  // namespace tensorferry::detail::moe
