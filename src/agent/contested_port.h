#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "tensorferry/config.h"

// TENSORFERRY_PORT reaches both a process's own agent and its MoE proxy, and only one can listen there. The first to
// start keeps the port, and the other takes a free one.
namespace tensorferry::detail {

// The port that a proxy of this process was given, or 0.
std::atomic<uint16_t>& port_of_moe_proxy();

// Also leaves out the advertised addresses that name a port, since they lead to whoever kept it. Warns.
Config with_free_port(const std::string& agent_name, Config config);

}  // namespace tensorferry::detail
