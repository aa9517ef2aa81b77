#pragma once

#include "moe/protocol/phases.h"

// Whether a receive phase's output lies over the call's input, which then cannot be read in place or in rounds.
namespace tensorferry::detail::moe {

bool overwrites_input(const Dispatch& phase);
bool overwrites_input(const Combine& phase, uint64_t result_rows);

}  // namespace tensorferry::detail::moe
