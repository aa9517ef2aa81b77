#pragma once

#include "moe/cuda/launch.h"
#include "moe/protocol/phases.h"

// Most decode steps are expert-major on mapped links, with FP8 or BF16 tokens and BF16 results. Such a phase takes
// microseconds, of which branches and the fetching of instructions are a tenth. So it has kernels of its own. They have
// the same source, but some of their arguments are constants, which leaves half of the instructions.
//
// The host picks them only if a phase has those values already, so both kinds of kernel compute the same.
namespace tensorferry::detail::moe {

// Calls `visit(argument, value)` for each argument that has a known value in the common case.
template <class Visit>
TENSORFERRY_PORTABLE void visit_shared_constants(Phase& phase, Visit visit) {
  visit(phase.has_wait_kernel, false);
  visit(phase.group.ranks, lesser(phase.group.ranks, kMostRanksOfLinkWarp));
  visit(phase.group.has_send_buffers, false);
  visit(phase.geometry.ranks, lesser(phase.geometry.ranks, kMostRanksOfLinkWarp));
  visit(phase.geometry.layout, Layout::ExpertMajor);
  visit(phase.geometry.carried_weights, 0U);
  visit(phase.scale_copy.unit, 4U);
  visit(phase.exposure.buffer, 0U);
  visit(phase.exposure.place, 0U);
  visit(phase.exposure.reclaims, 0U);
}

template <class Visit>
TENSORFERRY_PORTABLE void visit_constants(Dispatch& phase, Visit visit) {
  visit_shared_constants(phase, visit);
  visit(phase.input.conversion, phase.input.conversion == Conversion::None ? Conversion::None : Conversion::ToFp8);
  visit(phase.repeats, false);
  visit(phase.totals_only, false);
  visit(phase.first_token, 0U);
  visit(phase.previous, nullptr);
  visit(phase.counts_only, false);
  visit(phase.out_row_weights, nullptr);
}

template <class Visit>
TENSORFERRY_PORTABLE void visit_constants(Combine& phase, Visit visit) {
  visit_shared_constants(phase, visit);
  visit(phase.geometry.format, Format::Bf16);
  visit(phase.geometry.result_type, ResultType::Bf16);
  visit(phase.geometry.scale_bytes, 0U);
  visit(phase.input.conversion, Conversion::None);
  visit(phase.scale_copy.count, 0U);
  visit(phase.signals.words, nullptr);
  visit(phase.biases[0], nullptr);
  visit(phase.out_carried_weights, nullptr);
}

template <class Kind, class Visit>
TENSORFERRY_PORTABLE void visit_constants(WholeCall<Kind>& call, Visit visit) {
  visit_constants(call.send, visit);
  visit_constants(call.receive, visit);
}

template <class Arguments>
bool is_common_case(Arguments arguments) {
  bool all_match = true;
  visit_constants(arguments, [&](const auto& argument, auto value) { all_match &= argument == value; });
  return all_match;
}

template <class Arguments>
TENSORFERRY_PORTABLE Arguments as_common_case(Arguments arguments) {
  visit_constants(arguments, [](auto& argument, auto value) { argument = value; });
  return arguments;
}

}  // namespace tensorferry::detail::moe
