#include "moe/metrics.h"

#include "base/error.h"

namespace tensorferry::detail::moe {
namespace {

constexpr double kNanosecondsPerSecond = 1e9;
constexpr std::array<const char*, static_cast<size_t>(OperationKind::Count)> kOperationLabels{"dispatch", "combine"};
constexpr std::array<const char*, static_cast<size_t>(LinkKind::Count)> kLinkLabels{"local", "mapped", "mapped",
                                                                                    "network", "proxy"};

constexpr auto kDurationBounds = [] {
  std::array<double, Counters::kBuckets> bounds{};
  for (size_t bucket = 0; bucket < bounds.size(); ++bucket) {
    bounds[bucket] = static_cast<double>(Counters::kFirstBoundNs << bucket) / kNanosecondsPerSecond;
  }
  return bounds;
}();

void report_operations(const Counters::Operations& counted, Samples& samples, const std::string& labels) {
  for (size_t link = 0; link < kLinkLabels.size(); ++link) {
    samples.add("tensorferry_moe_received_bytes_total", "Bytes of rows and scales that came to this rank.",
                labels + "," + spell_labels({{"link", kLinkLabels[link]}}),
                static_cast<double>(counted.received_bytes[link]));
  }
  const double seconds = static_cast<double>(counted.nanoseconds) / kNanosecondsPerSecond;
  samples.add("tensorferry_moe_operation_seconds",
              "From a send phase's start until its receive phase has all messages.", labels,
              Histogram(kDurationBounds, counted.by_duration, seconds));
}

}  // namespace

void report_counters(Backend& backend, const Group& group, Samples& samples, const std::string& labels) {
  Counters counted;
  // After a fault on the GPU the other metrics are still wanted.
  if (error_from([&] { backend.copy(&counted, &group.control->counters, sizeof counted); })) return;
  const auto with = [&](std::string_view name, std::string_view value) {
    return labels + "," + spell_labels({{name, value}});
  };
  for (size_t kind = 0; kind < kOperationLabels.size(); ++kind) {
    report_operations(counted.operations[kind], samples, with("operation", kOperationLabels[kind]));
  }
  for (const auto& [direction, tokens] :
       {std::pair{"sent", counted.sent_tokens}, {"received", counted.received_tokens}}) {
    samples.add("tensorferry_moe_tokens_total", "Tokens that this rank dispatched, and that came for its experts.",
                with("direction", direction), static_cast<double>(tokens));
  }
  for (size_t expert = 0; expert < counted.expert_tokens.size(); ++expert) {
    if (counted.expert_tokens[expert] == 0) continue;
    samples.add("tensorferry_moe_expert_tokens_total", "Tokens that came for one of this rank's experts.",
                with("expert", std::to_string(expert)), static_cast<double>(counted.expert_tokens[expert]));
  }
}

}  // namespace tensorferry::detail::moe
