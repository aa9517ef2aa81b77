// A C interface returns only a status, so the cause of a failure goes to the log.
#pragma once

#include <exception>

#include "tensorferry/config.h"
#include "tensorferry/log.h"

namespace tensorferry::compat {

inline bool is_log_off() {
  try {
    return Config::from_environment().log == LogLevel::Off;
  } catch (const std::exception&) {
    return false;  // A bad setting may be the very failure to tell of.
  }
}

inline void log_failure(const char* function, const std::exception& failure) noexcept {
  if (!is_log_off()) write_log(LogLevel::Error, function, failure.what());
}

}  // namespace tensorferry::compat
