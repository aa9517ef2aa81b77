#pragma once

#include <memory>

#include "paths/common/requester.h"
#include "paths/ucx/transport.h"

namespace tensorferry::detail {

// For any memory of any agent. `requester` must be open on a UCX channel that has this transport.
std::unique_ptr<Route> make_ucx_route(std::shared_ptr<Requester> requester, UcxTransport transport);

// Why a transport that is slow counts as a fall.
std::string why_slow(const UcxTransport& transport);

}  // namespace tensorferry::detail
