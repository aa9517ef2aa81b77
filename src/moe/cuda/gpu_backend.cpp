#include <algorithm>
#include <bitset>
#include <thread>

#include "moe/backend.h"
#include "moe/cuda/common_case.h"
#include "moe/cuda/launch.h"
#include "moe/waiting.h"
#include "platform/pinned_pool.h"

// Embedded by the build.
extern "C" const unsigned char tensorferry_dispatch_image[], tensorferry_combine_image[],
    tensorferry_rank_major_dispatch_image[], tensorferry_rank_major_combine_image[], tensorferry_send_signalled_image[],
    tensorferry_send_repeat_image[], tensorferry_receive_repeat_image[], tensorferry_reclaim_image[],
    tensorferry_command_image[], tensorferry_placement_image[], tensorferry_summary_image[], tensorferry_wait_image[],
    tensorferry_send_staged_image[];

namespace tensorferry::detail::moe {
namespace {

constexpr uint64_t kMostRowsOfShortPhase = 16;  // For each block.
constexpr unsigned kWarpThreads = 32;
constexpr uint64_t kBlocksOfSum = 4;  // Each then sums its channels of a BF16 row of 7168 in one pass.
// Up to so many tokens, a call's time goes to launches and signalling rather than to rows.
constexpr uint32_t kFewTokens = 4;
// Each further block slows the signalling, and these still fill NVLink if the peers have many tokens.
constexpr unsigned kMostBlocksForFewTokens = 32;

// So many fill PCIe. With no more of the proxy's peers than these blocks, all messages would leave at once anyway.
constexpr unsigned kStagingBlocks = 4;

bool has_few_tokens(const Phase& phase) { return phase.tokens <= kFewTokens; }

// With `bypass`, no output overlaps an input, and the rows travel as they are.
bool is_plain_rank_major(const Phase& phase) {
  return phase.geometry.layout == Layout::RankMajor && phase.bypass && phase.geometry.ranks == phase.group.ranks &&
         phase.tokens <= kMostRankMajorTokens;
}

bool suits_rank_major_kernel(const Combine& phase) { return is_plain_rank_major(phase); }

bool suits_rank_major_kernel(const Dispatch& phase) {
  return is_plain_rank_major(phase) && phase.scale_order == ScaleOrder::Rows && phase.out_ranges == nullptr &&
         phase.geometry.experts() <= kMostRankMajorExperts &&
         phase.tokens << phase.geometry.top_k_bits <= kMostRankMajorChoices;
}

class VramBuffer final : public ShareableBuffer {
 public:
  VramBuffer(Gpu& gpu, std::unique_ptr<ImportedMemory> memory) : gpu_(gpu), memory_(std::move(memory)) {}

  std::byte* data() const override { return reinterpret_cast<std::byte*>(memory_->shift()); }
  ShareableHandle share(HandleForms forms) const override {
    return std::move(gpu_.export_memory(memory_->shift(), 1, 0, forms).chunks.at(0).handle);
  }

 private:
  Gpu& gpu_;
  std::unique_ptr<ImportedMemory> memory_;
};

class PinnedBuffer final : public Buffer {
 public:
  PinnedBuffer(Gpu& gpu, uint64_t bytes) : data_(borrow_pinned(gpu, bytes)) {}

  std::byte* data() const override { return data_.get(); }

 private:
  std::shared_ptr<std::byte> data_;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(int device, unsigned sm_budget, bool early_start)
      : device_(device), gpu_(start_gpu(device)), sm_budget_(sm_budget), early_start_(early_start) {}

  std::unique_ptr<ShareableBuffer> allocate(uint64_t bytes) override {
    return std::make_unique<VramBuffer>(gpu_, gpu_.allocate_shareable(bytes));
  }

  std::unique_ptr<Buffer> map(ShareableHandle handle, uint64_t bytes) override {
    ExportedMemory whole;
    whole.kind = ExportedMemory::Kind::CudaChunks;
    whole.end = bytes;
    whole.chunks.push_back({0, bytes, std::move(handle)});
    return std::make_unique<VramBuffer>(gpu_, gpu_.import_memory(whole));
  }

  std::unique_ptr<Buffer> allocate_for_nic(uint64_t bytes) override {
    return std::make_unique<VramBuffer>(gpu_, gpu_.allocate_for_nic(bytes));
  }

  std::unique_ptr<Buffer> allocate_on_host(uint64_t bytes) override {
    return std::make_unique<PinnedBuffer>(gpu_, bytes);
  }

  void copy(void* destination, const void* source, size_t bytes) override {
    gpu_.copy_with_engine(reinterpret_cast<uint64_t>(destination), reinterpret_cast<uint64_t>(source), bytes);
    for (const auto copied = gpu_.mark(); !copied->reached();) std::this_thread::yield();
  }

  bool reaches(const void* address) const override { return launcher_->reaches(address); }
  std::optional<uint64_t> capture_of(Stream stream) const override { return launcher_->capture_of(stream); }
  void call_at_each_replay(Stream stream, void (*function)(void*), void* argument) override {
    launcher_->call_at_each_replay(stream, function, argument);
  }
  Stream own_stream() const override { return gpu_.stream(); }

  void send(const Dispatch& phase, Stream stream) override {
    launch_send(wait_to_send_dispatch_, phase.repeats ? send_repeat_ : send_dispatch_,
                phase.totals_only ? 1 : phase.tokens, phase, stream);
  }

  void receive(const Dispatch& phase, Stream stream) override {
    launch_receive(wait_to_receive_dispatch_, phase.repeats ? receive_repeat_ : receive_dispatch_,
                   phase.counts_only ? 1 : most_arrivals(phase), phase, stream);
  }

  void send(const Combine& phase, Stream stream) override {
    launch_send(wait_to_send_combine_, phase.signals.words != nullptr ? send_signalled_ : send_combine_,
                rows_to_return(phase), phase, stream);
  }

  void receive(const Combine& phase, Stream stream) override {
    launch_receive(wait_to_receive_combine_, receive_combine_, parts_of_sums(phase), phase, stream);
  }

  bool run_as_one(const WholeCall<Dispatch>& call, Stream stream) override {
    return launch_whole(rank_major_dispatch_, whole_dispatch_, most_arrivals(call.receive), call, stream);
  }

  bool run_as_one(const WholeCall<Combine>& call, Stream stream) override {
    const uint64_t rows = std::max<uint64_t>(rows_to_return(call.send), parts_of_sums(call.receive));
    return call.send.signals.words == nullptr && launch_whole(rank_major_combine_, whole_combine_, rows, call, stream);
  }

  void run(const Command& command, Stream stream) override {
    launcher_->launch(command_, 1, round_up(command.group.ranks, kWarpThreads), &command, stream);
    if (command.action != Command::Action::Install && command.action != Command::Action::Remove) return;
    const bool is_channel = command.link.kind == LinkKind::Network || command.link.kind == LinkKind::Proxy;
    for (uint32_t peer = 0; peer < command.group.ranks; ++peer) {
      if (!command.peers.has(peer)) continue;
      channels_[peer] = is_channel;
      proxy_peers_[peer] = command.staging_buffer != nullptr;
    }
  }

  void run(const Reclaim& reclaim, Stream stream) override {
    launcher_->launch(reclaim_, 1, kWarpThreads, &reclaim, stream);
  }

  void run(const SlotLookup& lookup, Stream stream) override {
    launch(find_slots_, grid_for_items(lookup.choices), &lookup, stream);
  }

  void run(const TableWrite& write, Stream stream) override {
    launch(write_table_, grid_for_items(write.count), &write, stream);
  }

  void run(const LoadRead& read, Stream stream) override {
    launch(read_load_, grid_for_items(read.count), &read, stream);
  }

  void run(const Summary& summary, Stream stream) override {
    const Grid for_ids = grid_for_items(std::max(summary.sent_ids.count, summary.received_ids.count));
    launch(summarize_, Grid{2 + 2 * for_ids.blocks, for_ids.threads}, &summary, stream);
  }

  void wait() override { launcher_->wait(); }

  void drain(Stream stream) override { drain_stream(device_, stream); }

 private:
  struct Grid {
    unsigned blocks;
    unsigned threads;
  };

  struct Kernels {
    GpuKernel general;
    GpuKernel common = general;

    GpuKernel choose(const auto& arguments) const { return is_common_case(arguments) ? common : general; }
  };

  // Grids follow from the shape, not from the membership, which a graph cannot know.
  static uint64_t most_arrivals(const Phase& phase) {
    return phase.tokens + uint64_t{phase.geometry.ranks - 1} * phase.geometry.max_tokens;
  }

  static uint64_t rows_to_return(const Combine& phase) {
    const uint64_t returns_per_token = phase.geometry.max_returns / phase.geometry.max_tokens;
    const uint64_t tokens = most_arrivals(phase) - (phase.bypass ? phase.tokens : 0);
    // A token's rows are shared among the ranks.
    const uint64_t rows = tokens * divide_up<uint64_t>(returns_per_token, phase.geometry.ranks);
    return std::max<uint64_t>(rows, phase.weight_count() / kBlockThreads);
  }

  // With few tokens, several blocks share each sum.
  static uint64_t parts_of_sums(const Combine& phase) {
    return std::max<uint64_t>(phase.tokens, std::min<uint64_t>(kBlocksOfSum * phase.tokens, kMostBlocksForFewTokens));
  }

  // All are loaded at the start, because loading a kernel waits for those that are running.
  GpuKernel load(const void* image, const char* name) const {
    GpuKernel kernel = launcher_->load(image, name);
    kernel.starts_early &= early_start_;
    return kernel;
  }

  Grid grid_for(uint64_t rows, const Phase& phase) const {
    const unsigned budget = phase.sm_budget != 0 ? phase.sm_budget : sm_budget_;
    const unsigned most_blocks = budget == 0 ? gpu_.sm_count() : std::min(budget, gpu_.sm_count());
    const auto blocks = static_cast<unsigned>(std::clamp<uint64_t>(rows, 1, most_blocks));
    // A short phase leaves room on its SMs for the next one, which can then wait for its peers meanwhile. Within a
    // budget it needs all its threads, unless it has few tokens.
    const bool is_short =
        most_blocks == gpu_.sm_count() ? rows <= kMostRowsOfShortPhase * blocks : has_few_tokens(phase);
    return {blocks, is_short ? kBlockThreads / 2 : kBlockThreads};
  }

  Grid grid_for_items(uint32_t items) const {
    return {grid_for(divide_up(items, kSmallBlockThreads), Phase{}).blocks, kSmallBlockThreads};
  }

  void launch(GpuKernel kernel, Grid grid, const void* argument, Stream stream) {
    launcher_->launch(kernel, grid.blocks, std::min(kernel.most_threads, grid.threads), argument, stream);
  }

  // A graph keeps the choice that was made at its capture, which is right for any links.
  bool needs_wait_kernel(const Group& group) const { return group.ranks > kMostRanksOfLinkWarp || channels_.any(); }

  // With two slots its credit has come with the peer's last flag, so on a network link it has nothing to poll.
  bool needs_wait_kernel_to_send(const Group& group) const {
    return group.ranks > kMostRanksOfLinkWarp || (group.slots == 1 ? channels_ : proxy_peers_).any();
  }

  bool stages() const { return proxy_peers_.count() > kStagingBlocks; }

  template <class Kind>
  void launch_send(GpuKernel wait_kernel, const Kernels& kernels, uint64_t rows, Kind phase, Stream stream) {
    phase.has_wait_kernel = needs_wait_kernel_to_send(phase.group);
    launch_phase(wait_kernel, kernels, rows, phase, stream);
    if (stages()) launch(send_staged_, {kStagingBlocks, kBlockThreads}, &phase.group, stream);
  }

  template <class Kind>
  void launch_receive(GpuKernel wait_kernel, const Kernels& kernels, uint64_t rows, Kind phase, Stream stream) {
    phase.has_wait_kernel = needs_wait_kernel(phase.group);
    launch_phase(wait_kernel, kernels, rows, phase, stream);
  }

  template <class Kind>
  void launch_phase(GpuKernel wait_kernel, const Kernels& kernels, uint64_t rows, Kind& phase, Stream stream) {
    phase.stages = stages();
    const unsigned wait_threads = phase.stages ? kMostWaitThreads : round_up(phase.group.ranks + 1, kWarpThreads);
    if (phase.has_wait_kernel) launch(wait_kernel, {1, wait_threads}, &phase, stream);
    launch(kernels.choose(phase), grid_for(rows, phase), &phase, stream);
  }

  // One kernel saves the host a launch, which a graph does not pay for. There a kernel for each phase is quicker, since
  // the receive phase waits for its peers while the send phase signals them.
  bool is_quicker_as_one(const Phase& phase, Stream stream) const {
    return has_few_tokens(phase) && (phase.group.ranks == 1 || !capture_of(stream));
  }

  template <class Kind>
  bool launch_whole(GpuKernel rank_major, const Kernels& whole, uint64_t rows, const WholeCall<Kind>& call,
                    Stream stream) {
    const Kind& phase = call.receive;
    if (needs_wait_kernel(phase.group)) return false;
    Grid grid = grid_for(rows, phase);
    if (has_few_tokens(phase)) grid = {std::min(grid.blocks, kMostBlocksForFewTokens), kBlockThreads / 2};
    if (suits_rank_major_kernel(phase)) {
      launch(rank_major, grid, &phase, stream);
      return true;
    }
    if (phase.exposure.place == 0 && !is_quicker_as_one(phase, stream)) return false;
    launch(whole.choose(call), grid, &call, stream);
    return true;
  }

  int device_;
  Gpu& gpu_;
  unsigned sm_budget_;
  bool early_start_;
  std::bitset<kMaxRanks> channels_;  // The peers on network links and the proxy.
  std::bitset<kMaxRanks> proxy_peers_;
  std::unique_ptr<GpuLauncher> launcher_ = gpu_.make_launcher();
  Kernels send_dispatch_{load(tensorferry_dispatch_image, "tensorferry_send_dispatch"),
                         load(tensorferry_dispatch_image, "tensorferry_common_send_dispatch")};
  Kernels receive_dispatch_{load(tensorferry_dispatch_image, "tensorferry_receive_dispatch"),
                            load(tensorferry_dispatch_image, "tensorferry_common_receive_dispatch")};
  Kernels send_combine_{load(tensorferry_combine_image, "tensorferry_send_combine"),
                        load(tensorferry_combine_image, "tensorferry_common_send_combine")};
  Kernels receive_combine_{load(tensorferry_combine_image, "tensorferry_receive_combine"),
                           load(tensorferry_combine_image, "tensorferry_common_receive_combine")};
  Kernels whole_dispatch_{load(tensorferry_dispatch_image, "tensorferry_whole_dispatch"),
                          load(tensorferry_dispatch_image, "tensorferry_common_whole_dispatch")};
  Kernels whole_combine_{load(tensorferry_combine_image, "tensorferry_whole_combine"),
                         load(tensorferry_combine_image, "tensorferry_common_whole_combine")};
  GpuKernel rank_major_dispatch_ = load(tensorferry_rank_major_dispatch_image, "tensorferry_rank_major_dispatch");
  GpuKernel rank_major_combine_ = load(tensorferry_rank_major_combine_image, "tensorferry_rank_major_combine");
  Kernels send_signalled_{load(tensorferry_send_signalled_image, "tensorferry_send_signalled")};
  Kernels send_repeat_{load(tensorferry_send_repeat_image, "tensorferry_send_repeat")};
  Kernels receive_repeat_{load(tensorferry_receive_repeat_image, "tensorferry_receive_repeat")};
  GpuKernel wait_to_send_dispatch_ = load(tensorferry_wait_image, "tensorferry_wait_to_send_dispatch");
  GpuKernel wait_to_receive_dispatch_ = load(tensorferry_wait_image, "tensorferry_wait_to_receive_dispatch");
  GpuKernel wait_to_send_combine_ = load(tensorferry_wait_image, "tensorferry_wait_to_send_combine");
  GpuKernel wait_to_receive_combine_ = load(tensorferry_wait_image, "tensorferry_wait_to_receive_combine");
  GpuKernel send_staged_ = load(tensorferry_send_staged_image, "tensorferry_send_staged");
  GpuKernel reclaim_ = load(tensorferry_reclaim_image, "tensorferry_reclaim");
  GpuKernel command_ = load(tensorferry_command_image, "tensorferry_command");
  GpuKernel find_slots_ = load(tensorferry_placement_image, "tensorferry_find_slots");
  GpuKernel write_table_ = load(tensorferry_placement_image, "tensorferry_write_table");
  GpuKernel read_load_ = load(tensorferry_placement_image, "tensorferry_read_load");
  GpuKernel summarize_ = load(tensorferry_summary_image, "tensorferry_summarize");
};

}  // namespace

std::unique_ptr<Backend> make_gpu_backend(int device, unsigned sm_budget, bool early_start) {
  return std::make_unique<GpuBackend>(device, sm_budget, early_start);
}

}  // namespace tensorferry::detail::moe
