#pragma once

#include "moe/cpu/team.h"
#include "moe/protocol/halves.h"

// The four halves on the CPU. The caller routes, and the team moves the rows.
namespace tensorferry::detail::moe {

void send_on_cpu(const Dispatch& half, Team& team);
void receive_on_cpu(const Dispatch& half, Team& team);
void send_on_cpu(const Combine& half, Team& team);
void receive_on_cpu(const Combine& half, Team& team);

}  // namespace tensorferry::detail::moe
