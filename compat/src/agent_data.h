#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backends.h"
#include "forks.h"
#include "handles.h"
#include "metadata_queue.h"
#include "nixl.h"
#include "registrations.h"
#include "status.h"
#include "tensorferry/agent.h"
#include "views.h"

class nixlAgentData {
 public:
  nixlAgentData(const std::string& name, const tensorferry::Config& config, tensorferry::Seconds timeout);
  ~nixlAgentData();

  static nixlAgentData& of(nixlAgent& owner) { return *owner.data_; }

  // A forked child must take none of the locks here, since a thread of its parent may have held them.
  bool is_inherited() const { return tensorferry::nixl::fork_count() != forks_at_start; }
  void require_own_process() const;

  // Runs the body of one of NIXL's calls, and turns what it throws into a status.
  template <class Action>
  nixl_status_t attempt(std::string_view call, Action action) const {
    return reporter.attempt(call, [&] {
      require_own_process();
      action();
    });
  }

  // Empty for the agent's own name.
  std::optional<tensorferry::Peer> peer_named(const std::string& name) const;

  // Reports a failure with a peer, and forgets a lost one: engines repeat their handshake only then.
  nixl_status_t report(std::string_view call, const std::exception& failure,
                       const std::optional<tensorferry::Peer>& peer);

  const unsigned forks_at_start = tensorferry::nixl::fork_count();
  const tensorferry::nixl::Reporter reporter;
  const bool has_etcd;
  const tensorferry::Seconds fetch_timeout;
  const std::shared_ptr<tensorferry::Agent> shared_agent;  // Queued metadata calls own it too.
  tensorferry::Agent& agent = *shared_agent;
  tensorferry::nixl::Backends backends;
  tensorferry::nixl::Registrations registrations{agent};
  tensorferry::nixl::Handles<nixlDlistH, const tensorferry::nixl::Side> sides;
  tensorferry::nixl::Handles<nixlXferReqH, tensorferry::nixl::Request> requests;
  tensorferry::nixl::Views views;
  const std::shared_ptr<tensorferry::nixl::MetadataQueue> metadata_queue =
      std::make_shared<tensorferry::nixl::MetadataQueue>(reporter);
};
