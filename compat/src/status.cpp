#include "status.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "tensorferry/error.h"

namespace tensorferry::nixl {

nixl_status_t status_of(const std::exception& failure) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&failure)) return refusal->status;
  const auto* error = dynamic_cast<const Error*>(&failure);
  if (error == nullptr) return NIXL_ERR_UNKNOWN;
  switch (error->code()) {
    case ErrorCode::InvalidArgument:
    case ErrorCode::Released:
      return NIXL_ERR_INVALID_PARAM;
    case ErrorCode::NotRegistered:
    case ErrorCode::Stale:
      return NIXL_ERR_NOT_FOUND;
    case ErrorCode::BadMetadata:
      return NIXL_ERR_MISMATCH;
    case ErrorCode::Busy:
    case ErrorCode::NotStopped:
      return NIXL_ERR_REPOST_ACTIVE;
    case ErrorCode::NotPosted:
      return NIXL_ERR_NOT_POSTED;
    case ErrorCode::Cancelled:
      return NIXL_ERR_CANCELED;
    case ErrorCode::PeerLost:
      return NIXL_ERR_REMOTE_DISCONNECT;
    default:
      return NIXL_ERR_BACKEND;
  }
}

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  const bool is_set = value != nullptr && std::string_view(value).find_first_not_of(" \t") != std::string_view::npos;
  return is_set ? value : otherwise;
}

nixl_status_t Reporter::report(std::string_view call, const std::exception& failure) const {
  const nixl_status_t status = status_of(failure);
  try {
    log(LogLevel::Error, std::string(call) + ": " + nixlEnumStrings::statusStr(status) + ": " + failure.what());
  } catch (const std::bad_alloc&) {
    static_cast<void>(std::fputs("tensorferry error: a call failed, and there is no memory to say more\n", stderr));
  }
  return status;
}

void Reporter::log(LogLevel level, const std::string& text) const {
  if (level < level_) return;
  std::string line =
      (level == LogLevel::Error ? "tensorferry error [" : "tensorferry warning [") + agent_ + "]: " + text;
  std::ranges::replace_if(
      line, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  line += '\n';
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

}  // namespace tensorferry::nixl
