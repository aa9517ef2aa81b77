#pragma once

#include "tensorferry/kv.h"

namespace tensorferry::detail {

// Of one head for one token.
uint64_t head_bytes(const KvLayout& layout);

const char* to_string(KvType type);

}  // namespace tensorferry::detail
