#pragma once

#include "rdma/library.h"
#include "tensorferry/config.h"

namespace tensorferry::detail {

const RdmaLibrary& ucx_library();

// Why UCX does not start, if it does not.
MaybeError why_no_ucx(const Config& config);

// Loads the UCX that an agent with these settings would, without starting it.
rdma::Installation find_ucx(const Config& config);

}  // namespace tensorferry::detail
