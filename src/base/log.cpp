#include "base/log.h"

#include <fmt/format.h>

#include <array>
#include <cstdio>

namespace tensorferry::detail {

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return quoted + '"';
}

void Log::write(LogLevel level, std::string_view message) const {
  static constexpr std::array kLevels{"debug", "info", "warning", "error"};
  const std::string line =
      fmt::format("tensorferry {} [{}]: {}\n", kLevels.at(static_cast<size_t>(level)), source_, message);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace tensorferry::detail
