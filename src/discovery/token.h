#pragma once

#include <optional>
#include <string>

#include "base/crypto.h"

namespace tensorferry::detail {

// Empty for an empty token.
inline std::optional<Secret> key_from_token(const std::string& token) {
  return token.empty() ? std::nullopt : std::optional(sha256("TensorFerry discovery " + token));
}

}  // namespace tensorferry::detail
