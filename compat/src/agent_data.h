#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "backends.h"
#include "errands.h"
#include "handles.h"
#include "nixl.h"
#include "registrations.h"
#include "status.h"
#include "tensorferry/agent.h"

class nixlAgentData {
 public:
  nixlAgentData(const std::string& name, const tensorferry::Config& config, tensorferry::Seconds timeout);

  // Empty for the agent's own name.
  std::optional<tensorferry::Peer> peer_named(const std::string& name) const;

  // Reports a failure with a peer, and forgets a lost one: engines repeat their handshake only then.
  nixl_status_t report(std::string_view call, const std::exception& failure,
                       const std::optional<tensorferry::Peer>& peer);

  const tensorferry::nixl::Reporter reporter;
  const bool has_etcd;
  const tensorferry::Seconds fetch_timeout;
  tensorferry::Agent agent;
  tensorferry::nixl::Backends backends;
  tensorferry::nixl::Registrations registrations{agent};
  tensorferry::nixl::Handles<nixlDlistH> sides;
  tensorferry::nixl::Handles<nixlXferReqH> requests;

  std::mutex refusals_mutex;
  std::set<std::string> refusals;  // The peers whose listener refused the latest fetch.

  tensorferry::nixl::Errands errands{reporter};  // Last, because its threads use the rest.
};
