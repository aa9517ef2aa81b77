#pragma once

#include <memory>

#include "platform/gpu.h"

namespace tensorferry::detail {

// Pinned memory with any contents. It goes back to a pool, because freeing it would synchronise the device.
std::shared_ptr<std::byte> borrow_pinned(Gpu& gpu, uint64_t bytes);

}  // namespace tensorferry::detail
