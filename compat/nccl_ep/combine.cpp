// How a Handle turns NCCL-EP's combine into an Exchange's.
#include "handle.h"

namespace tensorferry::nccl_ep {
namespace {

moe::ResultType result_type_for(ncclDataType_t type) {
  if (type == ncclBfloat16) return moe::ResultType::Bf16;
  return type == ncclFloat16 ? moe::ResultType::Fp16 : moe::ResultType::Fp32;
}

}  // namespace

void Handle::combine(const ncclEpCombineInputs_t& inputs, const ncclEpCombineOutputs_t& outputs,
                     const ncclEpCombineConfig_t& config, cudaStream_t stream) {
  require_complete();
  if (!routing_) refuse_usage("the handle has had no dispatch since its latest update");
  if (read_enum(config.quant_recipe, NCCL_EP_COMB_QUANT_NVFP4, "quant_recipe") != NCCL_EP_COMB_QUANT_NONE) {
    refuse("TensorFerry does not support the quant_recipe NCCL_EP_COMB_QUANT_NVFP4");
  }
  const bool backward = is_backward(config.pass_direction);
  const bool applies_weights = is(moe::Layout::ExpertMajor);
  require_if(true, inputs.tokens, "inputs.tokens", "always");
  require_if(true, outputs.tokens, "outputs.tokens", "always");
  forbid_if(true, inputs.scales, "inputs.scales", "with this quant_recipe");
  require_if(backward, inputs.topk_weights, "inputs.topk_weights", "in the backward direction");
  forbid_if(!backward, inputs.topk_weights, "inputs.topk_weights", "in the forward direction");
  require_if(backward || applies_weights, outputs.topk_weights, "outputs.topk_weights", "in this layout and direction");
  forbid_if(!backward && !applies_weights, outputs.topk_weights, "outputs.topk_weights",
            "in this layout and direction");

  const Array rows =
      read(inputs.tokens, "inputs.tokens", row_axes(rows_) + Axes::kAny, {ncclBfloat16, ncclFloat16, ncclFloat32});
  const Array gradients = read_row_weights(inputs.topk_weights, "inputs.topk_weights", rows_);
  const Axes each_token = Axes() + ids_->rows;
  const Array summed = read(outputs.tokens, "outputs.tokens", each_token + rows.width, {rows.type});
  const Array weights = read(outputs.topk_weights, "outputs.topk_weights", each_token + shape_.top_k, {ncclFloat32});
  require_vectors(rows, "inputs.tokens");
  require_vectors(summed, "outputs.tokens");
  require_room(rows.row_bytes, "inputs.tokens");

  const moe::Results results{.rows = rows.data,
                             .hidden = static_cast<uint32_t>(rows.width),
                             .type = result_type_for(rows.type),
                             .unweighted = is(moe::Layout::Packed),
                             .carries_weights = backward,
                             .carried_weights = gradients.as<float>()};
  const moe::Sums sums{.rows = summed.data,
                       .weights = applies_weights ? weights.as<float>() : nullptr,
                       .carried_weights = backward ? weights.as<float>() : nullptr};
  moe::Exchange& exchange = group_->exchange();
  if (config.send_only == 0) return exchange.combine(*routing_, results, sums, as_number(stream));
  defer([this, sums, sent = exchange.send_combine(*routing_, results, as_number(stream))](cudaStream_t later) {
    group_->exchange().receive_combine(sent, sums, as_number(later));
  });
}

}  // namespace tensorferry::nccl_ep
