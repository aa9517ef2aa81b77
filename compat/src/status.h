#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include "nixl_types.h"
#include "tensorferry/config.h"

namespace tensorferry::nixl {

// A failure that this layer finds itself.
struct Refusal : std::runtime_error {
  Refusal(nixl_status_t code, const std::string& cause) : std::runtime_error(cause), status(code) {}
  nixl_status_t status;
};

nixl_status_t status_of(const std::exception& failure);

inline std::string in_quotes(std::string_view text) { return '"' + std::string(text) + '"'; }

// Blank counts as not set.
std::string variable(const char* name, const char* otherwise = "");

// NIXL's calls return a bare status, so the cause goes to standard error, in the form of the library's own log.
class Reporter {
 public:
  Reporter(std::string_view agent, LogLevel level) : agent_(in_quotes(agent)), level_(level) {}

  nixl_status_t report(std::string_view call, const std::exception& failure) const;
  void log(LogLevel level, const std::string& text) const;

  template <class Action>
  nixl_status_t attempt(std::string_view call, Action action) const {
    try {
      action();
      return NIXL_SUCCESS;
    } catch (const std::exception& failure) {
      return report(call, failure);
    }
  }

 private:
  std::string agent_;
  LogLevel level_;
};

}  // namespace tensorferry::nixl
