#pragma once

#include "base/samples.h"
#include "moe/backend.h"

namespace tensorferry::detail::moe {

// Adds what the phases have counted so far. It waits for no phase.
void report_counters(Backend& backend, const Group& group, Samples& samples, const std::string& labels);

}  // namespace tensorferry::detail::moe
