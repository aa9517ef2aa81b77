#pragma once

#include "rdma/library.h"
#include "tensorferry/config.h"

namespace tensorferry::detail {

// Null unless the process has an EFA device, or a setting asks for libfabric.
const RdmaLibrary* wanted_libfabric(const Config& config);

// Why libfabric does not start, if it does not.
MaybeError why_no_libfabric(const Config& config);

// Loads the libfabric that an agent with these settings would, and names its providers of reliable datagrams.
rdma::Installation find_libfabric(const Config& config, std::vector<std::string>& providers);

}  // namespace tensorferry::detail
