// A handle's memory and its updates.
#include "handle.h"

#include <bit>
#include <utility>

namespace tensorferry::nccl_ep {
namespace {

constexpr size_t kPartAlignment = 16;
constexpr size_t kMostAlignment = 4096;

moe::Layout layout_for(const Group& group, const ncclEpLayout_t& given) {
  const ncclEpLayout_t layout = read_enum(given, NCCL_EP_LAYOUT_FLAT, "layout");
  const bool is_low_latency = group.is_low_latency();
  if (layout == NCCL_EP_LAYOUT_EXPERT_MAJOR) return is_low_latency ? moe::Layout::ExpertMajor : moe::Layout::Packed;
  if (layout == NCCL_EP_LAYOUT_RANK_MAJOR && is_low_latency) return moe::Layout::RankMajor;
  if (layout == NCCL_EP_LAYOUT_FLAT && !is_low_latency) return moe::Layout::Flat;
  refuse(std::string("layout must be EXPERT_MAJOR or ") + (is_low_latency ? "RANK_MAJOR" : "FLAT") + " in this group");
}

void require_top_k(const char* name, int64_t top_k, uint32_t most) {
  if (top_k >= 1 && top_k <= most) return;
  refuse(std::string(name) + " is " + std::to_string(top_k) + ", but must be from 1 to " + std::to_string(most));
}

}  // namespace

HandlePlan::HandlePlan(const Group& group, const ncclEpLayout_t& layout, const ncclEpHandleConfig_t* config,
                       int top_k) {
  if (top_k <= 0 && !group.is_low_latency()) top_k = static_cast<int>(group.most_top_k());
  require_top_k("num_topk", top_k, group.most_top_k());
  shape = group.shape(layout_for(group, layout), top_k);
  const size_t alignment = std::max<size_t>(read_struct(config, "config").dispatch_output_per_expert_alignment, 1);
  if (!std::has_single_bit(alignment) || alignment > (shape.layout == moe::Layout::Packed ? kMostAlignment : 1)) {
    refuse(
        "dispatch_output_per_expert_alignment must be a power of two up to 4096, and is only for the "
        "high-throughput expert-major layout");
  }
  shape.alignment = alignment;

  const auto reserve = [this](size_t part) {
    return std::exchange(bytes, bytes + (part + kPartAlignment - 1) / kPartAlignment * kPartAlignment);
  };
  reserve(shape.routing_bytes());
  expert_counts = reserve(sizeof(int32_t) * shape.experts_per_rank);
  rank_counts = reserve(sizeof(int32_t) * shape.ranks);
  if (!group.is_low_latency()) ids = reserve(sizeof(int64_t) * shape.max_tokens * shape.top_k);
  if (shape.layout == moe::Layout::Flat || shape.layout == moe::Layout::RankMajor) {
    received_ids = reserve(sizeof(int32_t) * shape.max_rows() * shape.top_k);
  }
  if (shape.layout == moe::Layout::ExpertMajor) {
    scale_columns = reserve(sizeof(float) * shape.max_rows() * (group.config().max_token_bytes / kChannelsPerScale));
  }
}

Handle::Handle(std::shared_ptr<Group> group, const HandlePlan& plan, const ncclEpTensor_t* memory)
    : group_(std::move(group)), plan_(plan), shape_(plan.shape) {
  const Array given = read(memory, "handle_mem", Axes() + Axes::kAny, {ncclUint8});
  if (memory != nullptr &&
      (given.width < plan.bytes || reinterpret_cast<uintptr_t>(given.data) % kPartAlignment != 0)) {
    refuse("handle_mem must start at a multiple of 16 bytes, and have " + std::to_string(plan.bytes));
  }
  group_->make_room_for(plan.shape);
  if (memory == nullptr) own_memory_ = device().allocate(plan.bytes, group_->config().alloc);
  memory_ = static_cast<std::byte*>(memory == nullptr ? own_memory_.get() : given.data);
}

void Handle::require_complete() const {
  if (receive_) refuse_usage("the handle's call with send_only needs its ncclEpComplete first");
}

void Handle::require_room(size_t row_bytes, const char* name) const {
  if (row_bytes <= group_->config().max_token_bytes) return;
  refuse(std::string(name) + " needs " + std::to_string(row_bytes) + " bytes for a token, but max_token_bytes is " +
         std::to_string(group_->config().max_token_bytes));
}

// Low latency has no backward direction of its own, and NCCL-EP ignores the field there.
bool Handle::is_backward(const ncclEpPassDir_t& direction) const {
  return read_enum(direction, NCCL_EP_BWD_PASS, "pass_direction") == NCCL_EP_BWD_PASS && !group_->is_low_latency();
}

Axes Handle::row_axes(size_t rows) const {
  if (is(moe::Layout::ExpertMajor)) return Axes() + shape_.experts_per_rank + size_t{shape_.ranks} * shape_.max_tokens;
  return is(moe::Layout::RankMajor) ? Axes() + shape_.ranks + shape_.max_tokens : Axes() + rows;
}

Array Handle::read_row_weights(const ncclEpTensor_t* tensor, const char* name, size_t rows) const {
  return read(tensor, name, has_row_for_each_token() ? row_axes(rows) + shape_.top_k : row_axes(rows), {ncclFloat32});
}

Handle::Delivery Handle::read_counters(const ncclEpLayoutInfo_t& info) const {
  const bool is_low_latency = group_->is_low_latency();
  read_enum(info.recv_topk_idx_kind, NCCL_EP_EXPERT_ID_GLOBAL, "recv_topk_idx_kind");
  forbid_if(!is_low_latency, info.src_rank_counters, "src_rank_counters", "with high throughput");
  forbid_if(is_low_latency, info.recv_total_counter, "recv_total_counter", "with low latency");
  forbid_if(!is(moe::Layout::Packed), info.expert_offsets, "expert_offsets", "in this layout");
  const Axes experts = Axes() + shape_.experts_per_rank;
  Delivery delivery{.touch_up = {.ranks = shape_.ranks, .experts = shape_.experts_per_rank}};
  auto& [arrivals, work] = delivery;
  if (is_low_latency) {
    arrivals.expert_counts = read(info.expert_counters, "expert_counters", experts, {ncclInt32}).as<int32_t>();
    arrivals.rank_counts =
        read(info.src_rank_counters, "src_rank_counters", Axes() + shape_.ranks, {ncclInt32}).as<int32_t>();
  } else {
    const auto counters = [this](const ncclEpTensor_t* tensor, const char* name, const Axes& axes) {
      const Array array = read(tensor, name, axes, {ncclInt32, ncclInt64});
      return Integers{array.data, array.type == ncclInt64};
    };
    work.alignment = shape_.alignment;
    work.padded_counts = counters(info.expert_counters, "expert_counters", experts);
    work.offsets = counters(info.expert_offsets, "expert_offsets", experts);
    work.total = counters(info.recv_total_counter, "recv_total_counter", Axes() + 1);
    if (is(moe::Layout::Flat)) work.rank_counts = arrivals.rank_counts = part<int32_t>(plan_.rank_counts);
  }
  if (arrivals.expert_counts == nullptr) arrivals.expert_counts = part<int32_t>(plan_.expert_counts);
  work.expert_counts = arrivals.expert_counts;
  return delivery;
}

void Handle::touch_up(TouchUp work, cudaStream_t stream) const {
  const bool follows_counts = work.padded_counts.data != nullptr || work.offsets.data != nullptr ||
                              work.total.data != nullptr || work.padded_rows.data != nullptr ||
                              work.scale_columns != nullptr;
  if (!follows_counts) work.expert_counts = nullptr;
  if (follows_counts || work.id_count != 0) device().run(work, stream);
}

void Handle::update(const ncclEpTensor_t& topk_idx, const ncclEpLayoutInfo_t& info, cudaStream_t stream) {
  require_complete();
  Array ids = read(&topk_idx, "topk_idx", Axes() + Axes::kAny + Axes::kAny, {ncclInt32, ncclInt64});
  require_top_k("the width of topk_idx", static_cast<int64_t>(ids.width), plan_.shape.top_k);
  if (ids.rows > shape_.max_tokens) refuse("topk_idx has more rows than max_dispatch_tokens_per_rank");
  auto [arrivals, work] = read_counters(info);
  for (const ncclEpTensor_t* counters : {info.expert_counters, info.src_rank_counters}) {
    forbid_if(group_->is_low_latency(), counters, "a counter of layout_info",
              "here; with low latency it goes to dispatch");
  }
  moe::Exchange& exchange = group_->exchange();
  ids_.reset();
  routing_.reset();
  shape_.top_k = ids.width;
  id_kind_ = info.recv_topk_idx_kind;
  if (!group_->is_low_latency()) {
    device().copy(part<void>(plan_.ids), ids.data, ids.rows * ids.row_bytes, stream);
    ids.data = part<void>(plan_.ids);
    // Rows of no bytes bring only the counts. Every rank sends them, since another may want its counts.
    const uint32_t most_rows = group_->config().max_recv_tokens_per_rank;
    arrivals.capacity =
        most_rows != NCCL_EP_AUTO ? std::min<uint64_t>(most_rows, shape_.max_rows()) : shape_.max_rows();
    exchange.dispatch(shape_, tokens_for(ids, nullptr), memory_, arrivals, as_number(stream));
    touch_up(work, stream);
  }
  ids_ = ids;
}

moe::Tokens Handle::tokens_for(const Array& ids, const float* weights) const {
  // The packed layout asks for weights. Our combines apply none there, so any readable words will do.
  if (weights == nullptr && is(moe::Layout::Packed)) weights = ids.as<const float>();
  return {.count = ids.rows,
          .ids = ids.data,
          .wide_ids = ids.type == ncclInt64,
          .weights = weights,
          .format = moe::Format::Opaque};
}

void Handle::defer(std::function<void(cudaStream_t)> receive) {
  receive_ = std::move(receive);
  group_->add_in_flight(1);
}

void Handle::complete(cudaStream_t stream) {
  if (!receive_) return;
  group_->add_in_flight(-1);
  std::exchange(receive_, nullptr)(stream);
}

}  // namespace tensorferry::nccl_ep
