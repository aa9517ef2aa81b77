#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.h"
#include "memory/region.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "platform/host.h"

namespace tensorferry::detail {

// Who an agent is and how to reach it. It does not change while the agent lives.
struct Contact {
  std::string name;
  Credentials credentials;
  HostIdentity host;
  StartTime started;
  PathSet paths;
  Endpoint loopback;  // For peers in its network namespace. An empty address means none.
  Endpoint outward;   // For all others, which try the alternatives next.
  std::vector<Endpoint> alternatives;
  // Of a peer, and the loop's own: the one of those where it last completed a handshake.
  mutable std::optional<Endpoint> answered_at;

  std::string socket_name() const;
  std::vector<Endpoint> advertised() const;
  std::string list_advertised() const;
  void advertise(std::span<const Endpoint> likeliest_first);
};

struct Metadata {
  Contact contact;
  // Set in a full blob: a region up to this generation that is not listed has been deregistered.
  std::optional<uint64_t> complete_up_to;
  std::vector<RegionRef> regions;

  std::string encode() const;

  // Throws ErrorCode::BadMetadata.
  static Metadata decode(std::string_view blob);
};

}  // namespace tensorferry::detail
