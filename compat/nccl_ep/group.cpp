#include "group.h"

#include <charconv>
#include <cstdlib>
#include <numeric>

#include "arguments.h"

namespace tensorferry::nccl_ep {
namespace {

constexpr uint32_t kLeastHidden = 8;
constexpr uint64_t kLineBytes = 128;  // The rows of a message are multiples of this.

Seconds timeout_for(const ncclEpGroupConfig_t& config) {
  const char* variable = std::getenv("NCCL_EP_TIMEOUT_MS");
  const std::string_view text = variable == nullptr ? "" : variable;
  uint64_t milliseconds = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), milliseconds);
  if (!text.empty() && (parsed.ec != std::errc() || parsed.ptr != text.end())) {
    refuse("NCCL_EP_TIMEOUT_MS is not a whole number");
  }
  if (milliseconds != 0) return Seconds(static_cast<double>(milliseconds) / 1e3);
  return Seconds(config.timeout_ns != 0 ? static_cast<double>(config.timeout_ns) / 1e9 : 100);
}

void require_within(const char* name, uint32_t value, uint32_t least, uint32_t most) {
  if (value >= least && value <= most) return;
  refuse(std::string(name) + " is " + std::to_string(value) + ", but must be from " + std::to_string(least) + " to " +
         std::to_string(most));
}

}  // namespace

Group::Group(ncclComm_t comm, const ncclEpGroupConfig_t* config)
    : config_(read_struct(&required(config, "config"), "config")),
      communicator_(comm),
      device_(communicator_.device(), config_.max_num_sms) {
  start_exchange([this] {
    check_config();
    // Expert-major messages are up to top-k times as large, so they get room only once a handle needs it.
    const bool must_never_grow = is_low_latency() && config_.rdma_buffer_size != NCCL_EP_AUTO;
    return message_bytes_for(shape(must_never_grow ? moe::Layout::ExpertMajor : moe::Layout::Flat, most_top_k()));
  });
}

void Group::check_config() const {
  read_enum(config_.algorithm, NCCL_EP_ALGO_HIGH_THROUGHPUT, "algorithm");
  read_enum(config_.zero_copy, NCCL_EP_ZERO_COPY_ON, "zero_copy");
  read_enum(config_.overflow_policy, NCCL_EP_OVERFLOW_DROP, "overflow_policy");
  require_within("num_experts", config_.num_experts, 1, moe::kMaxExperts);
  require_within("max_dispatch_tokens_per_rank", config_.max_dispatch_tokens_per_rank, 1, moe::kMaxTokens);
  require_within("max_token_bytes", config_.max_token_bytes, 1, moe::kMaxRowBytes + moe::kMaxScaleBytes);
  require_within("num_topk", config_.num_topk, 0, moe::kMaxTopK);
  if (config_.num_experts % communicator_.ranks() != 0) refuse("num_experts is not a multiple of the ranks");
  if ((config_.alloc.alloc_fn == nullptr) != (config_.alloc.free_fn == nullptr)) {
    refuse("alloc needs both alloc_fn and free_fn, or neither");
  }
  if (is_low_latency()) return;
  if (config_.enable_mask != 0) refuse("enable_mask is only for the low-latency algorithm");
  if (config_.overflow_policy == NCCL_EP_OVERFLOW_DROP) {
    refuse("TensorFerry does not support the overflow_policy NCCL_EP_OVERFLOW_DROP");
  }
}

moe::Shape Group::shape(moe::Layout layout, uint32_t top_k) const {
  return {.ranks = communicator_.ranks(),
          .experts_per_rank = config_.num_experts / communicator_.ranks(),
          .hidden = kLeastHidden,
          .top_k = top_k,
          .max_tokens = config_.max_dispatch_tokens_per_rank,
          .layout = layout};
}

// The room for all that goes with the rows at any top-k, and then for the rows themselves.
uint64_t Group::message_bytes_for(const moe::Shape& wanted) const {
  const uint64_t copies =
      wanted.layout == moe::Layout::ExpertMajor ? std::min(wanted.top_k, wanted.experts_per_rank) : 1;
  const uint64_t row_bytes = (config_.max_token_bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  return shape(moe::Layout::Flat, most_top_k()).message_bytes() + copies * wanted.max_tokens * row_bytes;
}

// A rank whose own part fails still comes to the meeting, since the others would wait there for ever.
void Group::start_exchange(const std::function<uint64_t()>& message_bytes) {
  moe::ExchangeOptions options{.config = {}};
  std::unique_ptr<moe::Exchange> exchange;
  std::exception_ptr failure;
  try {
    options = {.rank = communicator_.rank(),
               .message_bytes = message_bytes(),
               .device = device_.ordinal(),
               .sm_budget = config_.max_num_sms,
               .timeout = timeout_for(config_),
               .nan_for_missing = config_.enable_mask == 0,
               .store = meeting_,
               .name = "nccl_ep"};
    options.shape = shape(moe::Layout::Flat, 1);
    exchange = std::make_unique<moe::Exchange>(options);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  meeting_->hold(communicator_, device_, [&] {
    if (failure) std::rethrow_exception(failure);
    connect(*exchange, stream_of_thread());
  });
  const std::lock_guard lock(mutex_);
  exchange_.swap(exchange);
  message_bytes_ = options.message_bytes;
}

void Group::connect(moe::Exchange& exchange, cudaStream_t stream) const {
  std::vector<uint32_t> all(communicator_.ranks());
  std::iota(all.begin(), all.end(), 0);
  exchange.connect(all, as_number(stream));
}

void Group::make_room_for(const moe::Shape& wanted) {
  if (message_bytes_for(wanted) <= message_bytes_) return;
  const auto is_active = [](const moe::RankReport& rank) { return rank.state == moe::RankState::Active; };
  if (!std::ranges::all_of(exchange().ranks(), is_active) || in_flight_ != 0) {
    refuse_usage(
        "this handle needs larger buffers, but a rank is masked or a call is not complete; make the handle "
        "earlier, or set rdma_buffer_size");
  }
  start_exchange([&] { return message_bytes_for(wanted); });
}

moe::Exchange& Group::exchange() {
  if (config_.enable_mask != 0) return *exchange_;
  const std::lock_guard lock(mutex_);
  try {
    if (!failure_) exchange_->check();
  } catch (const Error& error) {
    failure_.emplace(error.code(), std::string("the group can no longer be used: ") + error.what());
  }
  if (failure_) throw Error(*failure_);
  return *exchange_;
}

void Group::require_masks() const {
  if (config_.enable_mask == 0) refuse_usage("the group was made without enable_mask");
}

void Group::read_mask(int* mask, cudaStream_t stream) {
  require_masks();
  exchange_->read_mask(mask, as_number(stream));
  device_.run({.mask = mask, .ranks = communicator_.ranks()}, stream);
}

void Group::set_mask(const int* mask, cudaStream_t stream) {
  require_masks();
  if (mask[communicator_.rank()] == 0) refuse("mask has 0 for this rank, which cannot mask itself");
  std::vector<uint32_t> active, masked;
  for (uint32_t rank = 0; rank < communicator_.ranks(); ++rank) (mask[rank] != 0 ? active : masked).push_back(rank);
  exchange_->set_masked(active, false, as_number(stream));  // First, since it refuses a lost rank.
  exchange_->set_masked(masked, true, as_number(stream));
}

void Group::readmit_all(cudaStream_t stream) {
  require_masks();
  if (device_.is_capturing(stream)) refuse_usage("ncclEpMaskClean cannot be captured into a graph");
  if (in_flight_ != 0) refuse_usage("a call with send_only is not complete");
  device_.synchronize(stream);
  has_lost_rank();  // The error outlasts the new links.
  meeting_->hold(communicator_, device_, [&] { connect(*exchange_, stream_of_thread()); });
  const std::lock_guard lock(mutex_);
  lost_ranks_ = 0;
}

void Group::note_lost_ranks() {
  require_masks();
  const std::vector<moe::RankReport> ranks = exchange_->ranks();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].state <= moe::RankState::Masked || (lost_ranks_ >> rank & 1) != 0) continue;
    lost_ranks_ |= uint64_t{1} << rank;
    has_lost_rank_ = true;
  }
}

bool Group::has_lost_rank() {
  const std::lock_guard lock(mutex_);
  note_lost_ranks();
  return has_lost_rank_;
}

void Group::forget_lost_ranks() {
  const std::lock_guard lock(mutex_);
  note_lost_ranks();
  has_lost_rank_ = false;
}

}  // namespace tensorferry::nccl_ep
