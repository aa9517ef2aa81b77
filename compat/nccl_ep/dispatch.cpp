// How a Handle turns NCCL-EP's dispatch into an Exchange's.
#include "handle.h"

namespace tensorferry::nccl_ep {
namespace {

Words words_of(const Array& array) { return {array.as<uint32_t>(), static_cast<uint32_t>(array.row_bytes / 4)}; }

}  // namespace

moe::Tokens Handle::read_tokens(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchConfig_t& config) const {
  const ncclEpDispQuant_t recipe = read_enum(config.quant_recipe, NCCL_EP_DISP_QUANT_DS_FP8E3M4, "quant_recipe");
  const bool backward = is_backward(config.pass_direction);
  const bool has_scales = recipe == NCCL_EP_DISP_QUANT_FWD;
  require_if(true, inputs.tokens, "inputs.tokens", "always");
  require_if(!backward && !is(moe::Layout::ExpertMajor), inputs.topk_weights, "inputs.topk_weights", "in this layout");
  forbid_if(backward, inputs.topk_weights, "inputs.topk_weights", "in the backward direction");
  require_if(has_scales, inputs.scales, "inputs.scales", "by this quant_recipe");
  forbid_if(!has_scales, inputs.scales, "inputs.scales", "with this quant_recipe");
  if (has_scales && config.round_scales != 0) refuse("round_scales cannot change the scales that the caller gives");

  const Axes each_token = Axes() + ids_->rows;
  const Array weights = read(inputs.topk_weights, "inputs.topk_weights", each_token + shape_.top_k, {ncclFloat32});
  const Array rows = read(inputs.tokens, "inputs.tokens", each_token + Axes::kAny);
  const Array scales = read(inputs.scales, "inputs.scales", each_token + Axes::kAny);
  require_vectors(rows, "inputs.tokens");
  if (has_scales) require_vectors(scales, "inputs.scales");
  moe::Tokens tokens = tokens_for(*ids_, weights.as<float>());
  tokens.rows = rows.data;
  if (recipe != NCCL_EP_DISP_QUANT_DS_FP8E3M4) {
    require_room(rows.row_bytes + scales.row_bytes, "inputs.tokens");
    tokens.scales = scales.data;
    tokens.row_bytes = rows.row_bytes;
    tokens.scale_count = scales.row_bytes / tokens.scale_size;
    return tokens;
  }
  if (!group_->is_low_latency() || rows.type != ncclBfloat16 || rows.width % kChannelsPerScale != 0) {
    refuse("the quant_recipe DS_FP8E3M4 needs low latency, and BF16 tokens with a multiple of 128 channels");
  }
  require_room(rows.width + sizeof(float) * rows.width / kChannelsPerScale, "inputs.tokens");
  tokens.format = config.round_scales != 0 ? moe::Format::Fp8PowerOfTwo : moe::Format::Fp8;
  return tokens;
}

void Handle::read_output_rows(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchOutputs_t& outputs,
                              const moe::Tokens& tokens, Delivery& delivery) const {
  const bool quantises = tokens.format != moe::Format::Opaque;
  const bool has_scales = quantises || inputs.scales != nullptr;
  require_if(true, outputs.tokens, "outputs.tokens", "always");
  require_if(has_scales, outputs.scales, "outputs.scales", "by this quant_recipe");
  forbid_if(!has_scales, outputs.scales, "outputs.scales", "with this quant_recipe");

  const size_t width = inputs.tokens->sizes[1];
  const Axes axes = row_axes(Axes::kAny) + width;
  const Array rows = quantises ? read(outputs.tokens, "outputs.tokens", axes, {ncclFloat8e4m3, ncclUint8})
                               : read(outputs.tokens, "outputs.tokens", axes, {inputs.tokens->datatype});
  require_vectors(rows, "outputs.tokens");
  Array scales;
  if (has_scales) {
    const size_t count = quantises ? width / kChannelsPerScale : inputs.scales->sizes[1];
    scales = read(outputs.scales, "outputs.scales", row_axes(rows.rows) + count,
                  {quantises ? ncclFloat32 : inputs.scales->datatype});
    if (!quantises) require_vectors(scales, "outputs.scales");
  }

  auto& [arrivals, work] = delivery;
  arrivals.capacity = rows.rows;
  arrivals.rows = rows.data;
  arrivals.scales = scales.data;
  if (shape_.alignment > 1) {
    work.padded_rows = words_of(rows);
    work.padded_scales = words_of(scales);
  }
  if (quantises && is(moe::Layout::ExpertMajor)) {
    work.scale_columns = part<uint32_t>(plan_.scale_columns);
    arrivals.scales = part<void>(plan_.scale_columns);
    work.scale_rows = words_of(scales);
    work.rows_per_expert = shape_.ranks * shape_.max_tokens;
  }
}

void Handle::read_output_choices(const ncclEpDispatchOutputs_t& outputs, bool wants_global_ids,
                                 Delivery& delivery) const {
  auto& [arrivals, work] = delivery;
  forbid_if(is(moe::Layout::ExpertMajor), outputs.topk_weights, "outputs.topk_weights", "in this layout");
  forbid_if(!has_row_for_each_token(), outputs.topk_idx, "outputs.topk_idx", "in this layout");
  const Array weights = read_row_weights(outputs.topk_weights, "outputs.topk_weights", arrivals.capacity);
  const Array ids =
      read(outputs.topk_idx, "outputs.topk_idx", row_axes(arrivals.capacity) + shape_.top_k, {ncclInt32, ncclInt64});
  (has_row_for_each_token() ? arrivals.weights : arrivals.row_weights) = weights.as<float>();
  if (shape_.alignment > 1) work.padded_weights = {weights.as<uint32_t>(), 1};

  const bool is_wide = ids.type == ncclInt64;
  arrivals.ids = ids.as<int32_t>();
  work.first_expert = wants_global_ids ? group_->communicator().rank() * shape_.experts_per_rank : 0;
  if (work.first_expert == 0 && !is_wide) return;
  if (is_wide) {
    // Rows beyond the most that can arrive have no room in the handle. The touch-up clears them.
    arrivals.ids = part<int32_t>(plan_.received_ids);
    work.weights = arrivals.weights;
    arrivals.capacity = std::min(arrivals.capacity, shape_.max_rows());
  }
  work.local_ids = arrivals.ids;
  work.local_id_count = arrivals.capacity * ids.width;
  work.ids = {ids.data, is_wide};
  work.id_count = ids.rows * ids.width;
}

void Handle::dispatch(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchOutputs_t& outputs,
                      const ncclEpLayoutInfo_t& info, const ncclEpDispatchConfig_t& config, cudaStream_t stream) {
  require_complete();
  if (!ids_) refuse_usage("the handle needs an ncclEpUpdateHandle first");
  const bool backward = is_backward(config.pass_direction);
  forbid_if(backward, outputs.topk_weights, "outputs.topk_weights", "in the backward direction");
  forbid_if(backward, outputs.topk_idx, "outputs.topk_idx", "in the backward direction");
  const moe::Tokens tokens = read_tokens(inputs, config);
  Delivery delivery = read_counters(info);
  read_output_rows(inputs, outputs, tokens, delivery);
  const size_t rows = delivery.arrivals.capacity;
  const auto id_kind = info.recv_topk_idx_kind != NCCL_EP_EXPERT_ID_AUTO ? info.recv_topk_idx_kind : id_kind_;
  read_output_choices(outputs, id_kind == NCCL_EP_EXPERT_ID_GLOBAL, delivery);

  // The same ids give the same places, so the backward direction is a dispatch like any other.
  moe::Shape shape = shape_;
  if (tokens.format != moe::Format::Opaque) shape.hidden = inputs.tokens->sizes[1];
  moe::Exchange& exchange = group_->exchange();
  if (config.send_only == 0) {
    routing_ = exchange.dispatch(shape, tokens, memory_, delivery.arrivals, as_number(stream));
    touch_up(delivery.touch_up, stream);
  } else {
    routing_ = exchange.send_dispatch(shape, tokens, memory_, as_number(stream));
    defer([this, delivery](cudaStream_t later) {
      group_->exchange().receive_dispatch(*routing_, delivery.arrivals, as_number(later));
      touch_up(delivery.touch_up, later);
    });
  }
  rows_ = rows;
}

}  // namespace tensorferry::nccl_ep
