#include "agent/contested_port.h"

#include "base/fork.h"
#include "base/log.h"
#include "base/text.h"
#include "net/addresses.h"

namespace tensorferry::detail {
namespace {

struct ProxyPort {
  std::atomic<uint16_t> number{0};
};

}  // namespace

std::atomic<uint16_t>& port_of_moe_proxy() { return per_process<ProxyPort>().number; }

Config with_free_port(const std::string& agent_name, Config config) {
  Log(quote(agent_name), config.log)(
      LogLevel::Warning,
      "only one agent or MoE proxy can listen on port {}, so this one takes a free port; give it "
      "`port` if a firewall must know it",
      config.port);
  config.port = 0;
  std::string kept;
  for (const std::string& word : words(config.advertise)) {
    // The end of a bare IPv6 address passes for a port, but is then spelled otherwise.
    const std::optional<Endpoint> endpoint = parse_endpoint(word);
    if (!endpoint || endpoint->to_string() != word) kept += word + " ";
  }
  config.advertise = kept;
  return config;
}

}  // namespace tensorferry::detail
