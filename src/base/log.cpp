#include "base/log.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>

namespace tensorferry::detail {

std::string quote(std::string_view text) { return fmt::format("{:?}", text); }

void Log::write(LogLevel level, std::string_view message) const {
  static constexpr std::array kLevels{"debug", "info", "warning", "error"};
  const std::string line =
      fmt::format("tensorferry {} [{}]: {}\n", kLevels.at(static_cast<size_t>(level)), source_, message);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace tensorferry::detail
