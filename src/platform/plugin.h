#pragma once

#include <string>

namespace tensorferry::detail {

// Loads libtensorferry_<name>.so, from beside this library or else from the search path, for good. Throws
// ErrorCode::NoPath with the reason.
void* find_in_plugin(const std::string& name, const char* symbol);

}  // namespace tensorferry::detail
