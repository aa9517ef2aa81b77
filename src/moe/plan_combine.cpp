// How a Sequencer turns the arguments of a combine into its phases.
#include "moe/overlap.h"
#include "moe/sequencer.h"

namespace tensorferry::detail::moe {

RowSignals Sequencer::read_signals(const Geometry& geometry, const tensorferry::moe::Signals& signals) const {
  if (signals.words == nullptr) return {};
  if (geometry.layout != Layout::ExpertMajor)
    fail(ErrorCode::InvalidArgument, "only an expert-major combine takes signals");
  check_optional(signals.words, "signals", sizeof(uint32_t));
  const uint32_t most = geometry.rows_per_expert();
  const uint32_t rows = signals.rows_per_signal == 0 ? most : std::min(signals.rows_per_signal, most);
  return {signals.words, signals.expected, rows, divide_up(most, rows)};
}

std::shared_ptr<Operation> Sequencer::plan_combine(Operation& dispatch, const Results& results, bool rows_stay,
                                                   const float* weights) const {
  check_can_follow(dispatch);
  Shape shape = dispatch.shape;
  if (results.hidden != 0) shape.hidden = results.hidden;
  const Geometry geometry = combine_geometry(shape, results);
  const bool is_packed = shape.layout == Layout::Packed;
  if (results.scales != nullptr && (!results.as_fp8 || is_packed)) {
    fail(ErrorCode::InvalidArgument, "results with scales must be sent as FP8, and cannot be in the packed layout");
  }
  if (weights != nullptr && results.unweighted)
    fail(ErrorCode::InvalidArgument, "an unweighted combine takes no weights");
  check_room(most_follow_up_bytes(geometry), shape);
  const bool any = dispatch.dispatch->capacity > 0;
  check_array(results.rows, "experts' results", kVectorBytes, any);
  check_array(results.carried_weights, "carried weights", sizeof(float), any && results.carries_weights);
  check_optional(results.scales, "results' scales", sizeof(float));
  check_weights(weights, shape);

  Combine phase{{group_, geometry, dispatch.dispatch->routing, dispatch.dispatch->tokens}};
  phase.signals = read_signals(geometry, results.signals);
  phase.sm_budget = results.sm_budget;
  const bool has_scales = results.scales != nullptr;
  phase.input = {.rows = static_cast<const std::byte*>(results.rows),
                 .scales = reinterpret_cast<const std::byte*>(results.scales),
                 .scale_stride = has_scales ? geometry.scale_bytes : 0,
                 .row_bytes = has_scales ? geometry.channel_bytes : geometry.sum_bytes(),
                 .conversion = results.as_fp8 && !has_scales ? Conversion::ToFp8 : Conversion::None};
  phase.scale_copy.count = geometry.scale_words();
  const bool moves_as_is = !is_packed && phase.signals.words == nullptr;
  phase.exposure = exposure_for(phase, dispatch.dispatch->capacity, moves_as_is);
  // Own rows are summed by rank or quantised as all others are, so that the bits never depend on `rows_stay`. Only in
  // a send buffer are FP8 rows known to lie near their scales.
  phase.bypass =
      moves_as_is && !results.carries_weights && (phase.exposure.place != 0 || (rows_stay && !results.as_fp8));
  phase.weights = weights;
  phase.carried_weights = results.carried_weights;
  const float* kept = weights == nullptr ? dispatch.kept_weights : phase.routing.combine_weights;
  auto combine = std::make_shared<Operation>(Operation{.owner = id_,
                                                       .shape = shape,
                                                       .combine = phase,
                                                       .kept_weights = kept,
                                                       .result_rows = dispatch.dispatch->capacity});
  dispatch.last_follow_up = combine;
  return combine;
}

Combine Sequencer::plan_receive(Operation& combine, const Sums& sums) const {
  check_unreceived(combine, false);
  Combine phase = *combine.combine;
  const bool any = phase.tokens > 0;
  const bool carries_weights = phase.geometry.carried_weights != 0;
  check_weights(sums.weights, combine.shape);
  check_array(sums.rows, "sums", kVectorBytes, any);
  plan_output(combine, sums.rows);
  check_array(sums.carried_weights, "carried weights of the sums", sizeof(float), any && carries_weights);
  for (const void* bias : sums.biases) check_optional(bias, "biases", kVectorBytes);
  if (sums.weights != nullptr && phase.geometry.unweighted) {
    fail(ErrorCode::InvalidArgument, "an unweighted combine takes no weights");
  }
  const bool needs_weights = combine.shape.layout == Layout::ExpertMajor && !phase.geometry.unweighted;
  phase.weights = !needs_weights ? nullptr : sums.weights == nullptr ? combine.kept_weights : sums.weights;
  if (phase.weights == nullptr && any && needs_weights) fail(ErrorCode::InvalidArgument, "the weights are missing");

  size_t biases = 0;
  for (const void* bias : sums.biases) {
    if (bias != nullptr) phase.biases[biases++] = static_cast<const std::byte*>(bias);
  }
  if (phase.signals.words != nullptr) phase.sm_budget = 0;  // The kernel that needed the other SMs has ended.
  phase.out_rows = static_cast<std::byte*>(sums.rows);
  phase.out_carried_weights = carries_weights ? sums.carried_weights : nullptr;
  check_rounds(combine.shape, phase.exposure, overwrites_input(phase, combine.result_rows));
  return phase;
}

}  // namespace tensorferry::detail::moe
