#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <functional>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "tensorferry/error.h"

namespace tensorferry::detail {

// Empty means success.
using Outcome = std::optional<Error>;
using Completion = std::function<void(const Outcome&)>;

template <class... Args>
Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(code, format, std::forward<Args>(args)...);
}

inline std::string errno_text(int number = errno) { return std::generic_category().message(number); }

// Passes on the result of a system call, or throws "cannot <action>: <errno>".
template <class Result>
Result check_system(Result result, const char* action) {
  if (result < 0) fail(ErrorCode::System, "cannot {}: {}", action, errno_text());
  return result;
}

// Made ahead, since there may be no memory for it when it is needed. A copy of it takes none.
inline const Error* const kOutOfMemory = new Error(ErrorCode::System, "out of memory or address space");

// Turns whatever `action` throws into an Outcome, so that no failure is lost on a library thread.
template <class Action>
Outcome attempt(Action&& action) {
  try {
    std::forward<Action>(action)();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return *kOutOfMemory;
  } catch (const std::exception& error) {
    return Error(ErrorCode::System, error.what());
  }
}

}  // namespace tensorferry::detail
