#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tensorferry::detail {

// What NIXL's telemetry variables ask for. Each call throws for a bad value of a variable that it reads.
namespace nixl_telemetry {

// Empty unless they ask for a Prometheus exporter.
std::optional<uint16_t> port();
// Why something else that they ask for will not happen; empty if there is nothing.
std::string unsupported_sink();
bool wants_loopback();
std::vector<double> buckets_in_microseconds();
// Patterns of the events to export; empty for all.
std::vector<std::string> enabled_events();

}  // namespace nixl_telemetry
}  // namespace tensorferry::detail
