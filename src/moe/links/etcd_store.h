#pragma once

#include <memory>
#include <string>

#include "tensorferry/moe/store.h"

namespace tensorferry::detail::moe {

// `endpoints` as in Config::etcd, and empty for that setting. Keys lie under Config::etcd_prefix, and go when the
// process that set them has.
std::shared_ptr<tensorferry::moe::Store> open_etcd_store(const std::string& endpoints);

}  // namespace tensorferry::detail::moe
