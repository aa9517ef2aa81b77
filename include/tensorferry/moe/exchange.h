#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensorferry/config.h"
#include "tensorferry/export.h"
#include "tensorferry/moe/placement.h"
#include "tensorferry/moe/shape.h"
#include "tensorferry/moe/store.h"

namespace tensorferry::detail::moe {
class Rank;
struct Operation;
struct PrivateCalls;
}  // namespace tensorferry::detail::moe

namespace tensorferry::moe {

// A cudaStream_t. The CPU back end ignores it, and has finished when a call returns.
using Stream = uintptr_t;

inline constexpr int kCpu = -1;

// How a rank reaches a peer. Over a mapped link it stores straight into the peer's memory. Over a network link a thread
// does so by RDMA. The proxy is a thread that forwards buffers in host memory through a transfer agent.
enum class Link : uint8_t { Mapped, Proxy, Network };

// The options of an Exchange. All ranks of a group need the same `shape`, `message_bytes`, `in_flight` and
// `config.moe_send_buffer_mib`.
struct TENSORFERRY_API ExchangeOptions {
  uint32_t rank = 0;
  // The buffers are sized for this shape, whose `ranks` is the most that can join. A call may use any that fits.
  Shape shape = {};
  // Room for larger messages than the shape's.
  uint64_t message_bytes = 0;
  // How many operations may have sent but not yet received: 1 or 2. Each inbox has this many buffer slots.
  unsigned in_flight = 2;

  // A CUDA device or kCpu. Empty takes the thread's current GPU, and the CPU where there is none.
  std::optional<int> device = {};
  unsigned sm_budget = 0;  // The most SMs that one kernel uses; 0 allows the whole GPU.
  Seconds timeout{30};     // How long an operation waits for a silent rank before it drops it.
  // A token that needs a rank that is not active sums to NaN. For callers who read no mask.
  bool nan_for_missing = false;

  std::shared_ptr<Store> store = {};
  std::string name = "moe";  // Tells apart groups that share a store.
  // Empty takes for each peer the first that works: a mapped link, a network link, the proxy.
  std::optional<Link> link = {};
  // For network links and the proxy's agent. `strict`, `log`, `copy_threads` and the `moe_` settings apply to the
  // exchange itself.
  Config config = Config::from_environment();
  // Maps peers on other hosts of the NVLink domain too, if `config.paths` allows nvlink_fabric. The loss of such a
  // host can then end this rank's CUDA context.
  bool allow_fabric = true;

  // What the exchange will allocate on its device.
  uint64_t buffer_bytes() const;
};

// The distances between scales, in bytes.
struct ScaleStrides {
  int64_t token = 0;
  int64_t scale = 0;
};

// The input of a dispatch. All arrays are dense and lie on the exchange's device; rows start at multiples of 16 bytes.
struct Tokens {
  uint64_t count = 0;
  const void* rows = nullptr;    // [count, hidden] in BF16, or in `format` if it is opaque or there are scales.
  const void* scales = nullptr;  // [count, scales], for rows that are quantised already.
  const void* ids = nullptr;     // [count, top_k] experts, or -1.
  bool wide_ids = false;         // 64 bits instead of 32.
  // [count, top_k]. Delivered in the layouts with a row for each token, and applied by the combine in the others.
  const float* weights = nullptr;
  Format format = Format::Bf16;

  // These three describe the opaque format. Rows of 0 bytes make a routing and deliver the counts, but move no row.
  uint32_t row_bytes = 0;    // A multiple of 16.
  uint32_t scale_count = 0;  // For each token.
  uint32_t scale_size = 4;   // Of one scale: 1, 2 or 4 bytes.

  std::optional<ScaleStrides> scale_strides = {};  // For scales that are not dense.
  const float* global_scale = nullptr;             // One value, for quantising to NVFP4.
  unsigned sm_budget = 0;                          // Replaces the exchange's for this dispatch, unless it is 0.
};

// Where a dispatch delivers. Whatever is null is left out. Rows that no token fills keep their bytes.
struct Arrivals {
  uint64_t capacity = 0;  // In rows. Flat and packed outputs may have fewer than Shape::max_rows(); see check().
  void* rows = nullptr;
  void* scales = nullptr;            // [capacity, scales], but [experts_per_rank, words, rows] for expert-major FP8.
  int32_t* expert_counts = nullptr;  // [experts_per_rank]: each one's rows, or else the `ids` that name it.
  int32_t* rank_counts = nullptr;    // [ranks]: the tokens that came from each.
  int32_t* source_tokens = nullptr;  // [capacity]: each row's index at its source.
  // With a row for each token and expert. [experts_per_rank, ranks]: first row in the expert << 32 | rows.
  int64_t* ranges = nullptr;
  // With a row for each token. [capacity, top_k]: local experts and their weights; -1 and 0 in all other places.
  int32_t* ids = nullptr;
  float* weights = nullptr;
  // With a row for each token and expert. [capacity]: the sum of the weights with which the token names the expert.
  float* row_weights = nullptr;
  // Arranges the scales for block-scaled matrix products: [tiles, words, 32, 4] of 32-bit words, where row r is at
  // [r / 128, word, r % 32, r % 128 / 32]. In the expert-major layout each expert has tiles of its own.
  bool tiled_scales = false;
};

// The words through which a kernel on another stream says which of its results it has written. It must store them with
// release semantics. Only the expert-major layout takes them.
struct Signals {
  const uint32_t* words = nullptr;  // [experts_per_rank, signals of each]. Null means that all results are written.
  uint32_t expected = 0;            // The value that says so.
  uint32_t rows_per_signal = 0;     // 0 means one signal for each expert.
};

// The experts' output, in the layout and with the capacity of the arrivals. All ranks need the same `hidden`, `type`,
// `as_fp8`, `unweighted` and `carries_weights`.
struct Results {
  const void* rows = nullptr;
  uint32_t hidden = 0;  // 0 means that of the dispatch.
  ResultType type = ResultType::Bf16;
  // Sends BF16 results in Format::Fp8. If there are scales, [capacity, hidden / 128], the rows are FP8 already.
  bool as_fp8 = false;
  const float* scales = nullptr;
  // Adds each row once and applies no weight, in any layout.
  bool unweighted = false;
  // Also takes floats back to the tokens: [capacity, top_k] with a row for each token, and [capacity] otherwise.
  bool carries_weights = false;
  const float* carried_weights = nullptr;
  Signals signals = {};
  // Replaces the exchange's for this combine, unless it is 0. With signals it bounds the send phase alone.
  unsigned sm_budget = 0;
};

// Where a combine delivers.
struct Sums {
  void* rows = nullptr;            // [tokens, hidden] of the results' type.
  const float* weights = nullptr;  // [tokens, top_k], for the expert-major layout. Null takes those that were sent.
  std::array<const void*, 2> biases = {};  // Each is null or like `rows`. The sums start from them.
  float* carried_weights = nullptr;        // [tokens, top_k]: for each choice, the sum of what the ranks carried back.
};

// Names one dispatch or combine, for its later phases. That of a dispatch also names its routing.
class Handle {
 private:
  friend class Exchange;
  friend struct detail::moe::PrivateCalls;
  explicit Handle(std::shared_ptr<detail::moe::Operation> operation) : operation_(std::move(operation)) {}
  std::shared_ptr<detail::moe::Operation> operation_;
};

// One rank of the group, as this rank sees it.
struct RankReport {
  RankState state = RankState::Unconnected;
  std::optional<Link> link;  // Empty for this rank and for one that is not connected.
  std::string reason;        // Why the link is not a faster one.
};

// One rank of a group that exchanges tokens. An operation (a dispatch or a combine) involves every rank whose state is
// RankState::Active, and all of those must make the same operations in the same order. Calls take effect in the order
// they are made, also across streams. All but connect, disconnect and close can be captured into a CUDA graph, whose
// launches the caller orders with the other calls.
class TENSORFERRY_API Exchange {
 public:
  explicit Exchange(const ExchangeOptions& options);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  // A CUDA device or kCpu.
  int device() const;

  // Makes a new link to each of the ranks, which must name this one too. Waits for them and for the stream. If some
  // fail, the others are connected and the error names those that are not.
  void connect(std::span<const uint32_t> ranks, Stream stream, bool active = true, Seconds timeout = Seconds{300});
  // Ends the links to these ranks, once what was sent on them has arrived or the timeout has passed.
  void disconnect(std::span<const uint32_t> ranks, Stream stream);

  // Operations skip a masked rank, but its link stays. Two ranks must mask and unmask each other between the same two
  // operations.
  void set_masked(std::span<const uint32_t> ranks, bool masked, Stream stream);
  // Replaces ExchangeOptions::timeout, for captured graphs too.
  void set_timeout(Seconds timeout, Stream stream);
  // Writes 0 for each active rank and 1 for each other to device memory.
  void read_mask(int32_t* mask, Stream stream);

  // The state of each rank. Like check(), it reflects the operations that have finished, and does not wait for others.
  std::vector<RankReport> ranks() const;
  // Throws for the ranks that were dropped, and the bad input that the device met, since the last call. It goes on
  // throwing for a dropped rank until the caller has masked it, disconnected it or connected to it again.
  void check();

  // Hands out the next of the `in_flight` send buffers, for the rows of one dispatch or combine, which must start
  // there. Their scales may follow at a multiple of 16 bytes. Mapped peers read such rows in place. The stream first
  // waits until they have read the buffer's earlier rows. From then until the operation is sent it may be written,
  // also as the rows of an earlier operation's output. The pointer keeps the memory, also after close().
  std::shared_ptr<void> send_buffer(uint64_t bytes, Stream stream);

  // Replaces the placement table, for captured graphs too. All ranks must set the same one between the same two
  // operations. The first call waits for the stream, cannot be captured, and fixes the numbers of layers and experts.
  void set_placement(const PlacementTable& table, Stream stream);
  // Writes the ids for a dispatch: for each choice, the slot of one of its expert's replicas on an active rank. `slots`
  // is like the ids, and may be they. check() throws for an expert that has no such replica.
  void find_slots(const ExpertChoices& choices, void* slots, Stream stream);
  // Writes [layers, experts] to device memory: how often this rank's find_slots() has met each since the last reset.
  void read_load(int64_t* load, bool reset, Stream stream);

  // Sends each token to the ranks of its experts, and delivers the tokens for this rank's. `routing` is
  // Shape::routing_bytes() of device memory, which must last until the dispatch's last combine.
  Handle dispatch(const Shape& shape, const Tokens& tokens, void* routing, const Arrivals& arrivals, Stream stream);
  // Sends the experts' results back, and delivers the sum for each of this rank's tokens.
  void combine(const Handle& dispatch, const Results& results, const Sums& sums, Stream stream);
  // Sends other rows by the routing of an earlier dispatch, to the very places in the output that its rows took. Rows
  // from a rank that has been lost since are zeros. It reads no ids, and weights only if expert-major. It delivers only
  // rows, scales and row weights, and combines go on using the earlier handle.
  void repeat_dispatch(const Handle& dispatch, const Tokens& tokens, const Arrivals& arrivals, Stream stream);

  // The send phase of dispatch(). Its input may be reused afterwards, unless `rows_stay` promises to leave the rows
  // alone until the receive phase, which saves a copy of this rank's own. With several rounds it sends only the counts,
  // so it needs that promise for all of `tokens`, and the other two send phases cannot be called.
  Handle send_dispatch(const Shape& shape, const Tokens& tokens, void* routing, Stream stream, bool rows_stay = false);
  // Delivers the two kinds of counts alone, so that the caller can size the rest.
  void count_dispatch(const Handle& dispatch, int32_t* expert_counts, int32_t* rank_counts, Stream stream);
  // The send phase of repeat_dispatch(). Its input may be reused afterwards, and its handle is for the receive phase.
  Handle send_repeated_dispatch(const Handle& dispatch, const Tokens& tokens, Stream stream);
  // The receive phase of dispatch() and repeat_dispatch().
  void receive_dispatch(const Handle& dispatch, const Arrivals& arrivals, Stream stream);
  // The send phase of combine(), with `rows_stay` as for send_dispatch().
  Handle send_combine(const Handle& dispatch, const Results& results, Stream stream, bool rows_stay = false);
  // With expert-major weights that replace those of the dispatch.
  Handle send_combine(const Handle& dispatch, const Results& results, Stream stream, bool rows_stay,
                      const float* weights);
  // The receive phase of combine().
  void receive_combine(const Handle& combine, const Sums& sums, Stream stream);

  // Delivers what was sent, within the timeout, leaves the group and frees the buffers. No graph that uses the exchange
  // may run, now or later.
  void close();

 private:
  friend struct detail::moe::PrivateCalls;
  std::unique_ptr<detail::moe::Rank> rank_;
};

}  // namespace tensorferry::moe
