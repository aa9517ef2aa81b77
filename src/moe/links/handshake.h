#pragma once

#include <functional>

#include "base/crypto.h"
#include "moe/backend.h"
#include "moe/links/liveness_dial.h"
#include "moe/links/network.h"
#include "moe/links/peer_monitor.h"
#include "moe/links/proxy.h"
#include "platform/host.h"
#include "transports/nvlink_membership.h"

namespace tensorferry::detail::moe {

using tensorferry::moe::ExchangeOptions;
using tensorferry::moe::Link;

// The memory of one link: two buffers if it is mapped, or else a channel.
struct LinkMemory {
  Link kind = Link::Mapped;
  std::string reason = {};  // Why it is not a faster kind.
  bool is_fallback = false;
  std::unique_ptr<ShareableBuffer> inbox = {};
  std::unique_ptr<Buffer> outbox = {};
  std::unique_ptr<Channel> channel = {};
  PeerLiveness liveness = {};                   // Empty for the proxy.
  std::unique_ptr<Buffer> peer_buffers = {};    // The peer's send buffers, on a mapped link.
  std::unique_ptr<Buffer> staging_buffer = {};  // For the proxy, on a GPU.
};

// What a handshake needs of its rank.
struct LinkMaker {
  const ExchangeOptions& options;
  const Group& group;
  Backend& backend;
  bool on_gpu;
  const ShareableBuffer* send_buffers;  // Null if there are none.
  const PeerMonitor* monitor;           // Null if only the proxy is allowed.
  const NvlinkMembership* nvlink;       // Null unless the rank may map peers on other hosts.
  std::function<std::unique_ptr<ShareableBuffer>(uint32_t peer)> take_inbox;
  std::vector<const RdmaLibrary*> libraries;  // For network links, best first.
  std::function<Network&()> network;
  std::function<Proxy&()> proxy;
};

// Makes a link with one peer through the store, without ever waiting, so that many run side by side.
//
// Each side offers a fresh nonce and echoes the other's, which tells a live peer from the keys that a dead one left.
// The two then go through the same states together. In each, a side posts a value and reads the other's.
//
//   Mapped by descriptors     Offered -> SentInbox -> MappedInbox -> Done
//   Mapped by fabric handles  Offered -> SentInbox -> MappedInbox -> Dialing -> Done
//   Network                   Offered -> SentNetworkInfo -> SentEndpointCount -> Trying -> SentTrial -> Dialing -> Done
//   Proxy                     Offered -> SentProxyInfo -> Probing
//
// If either side posts that it cannot make the link, both start on the next kind that they allow.
class Handshake {
 public:
  Handshake(const LinkMaker& maker, uint32_t peer);

  // True when the link is made. Throws if it cannot be.
  bool advance();

  uint32_t peer() const { return peer_; }
  LinkMemory take_link() { return std::move(link_); }
  std::string what_is_missing() const;

 private:
  // Up to SentProxyInfo, and but for the first, a state waits for the peer's value.
  enum class State : uint8_t {
    Offered,
    SentInbox,
    MappedInbox,
    SentNetworkInfo,
    SentEndpointCount,
    SentTrial,
    SentProxyInfo,
    Trying,
    Probing,
    Dialing,
    Done
  };

  struct Offer {
    Secret nonce{};
    Secret echo{};
    std::string parameters = {};
    HostIdentity host = {};
    std::string socket = {};
    bool on_gpu = false;
    std::optional<Link> link = {};
    std::string nvlink = {};     // NvlinkMembership::encode().
    std::string libraries = {};  // A byte for the path of each that it may use for a network link.
  };

  void restart();
  void publish_offer() const;
  std::optional<Offer> read_offer();
  void match_offer(const Offer& offer);
  bool shares_sockets() const { return mine_.host.same_network(theirs_.host); }
  bool is_required(Link kind) const { return mine_.link == kind || theirs_.link == kind; }
  std::string why_not_mappable() const;
  void post(State state, char outcome, const std::string& value);
  std::string state_key(const Secret& nonce) const;
  void take_answer(const std::string& answer);
  void try_step(State state, const std::function<std::string()>& step);
  [[noreturn]] void give_up(State state, const Error& cause);
  // Each gives the value to post.
  std::string send_inbox();
  std::string map_outbox();
  std::string describe_inbox();
  std::string map_described_outbox(std::string_view description);
  std::string offer_liveness();
  std::string open_network_link(const RdmaLibrary& library);
  std::string take_network_info(std::string_view info);
  void start_trial(std::string_view endpoint_count);
  void finish_trial();
  bool finish_dialing();
  void use_next_kind(const std::string& failure);
  void use_proxy();

  const LinkMaker& maker_;
  uint32_t peer_;
  State state_ = State::Offered;
  unsigned posts_ = 0;
  Offer mine_;
  Offer theirs_;
  UniqueFd listener_;
  std::optional<LivenessDial> liveness_dial_;
  std::string own_failure_;
  bool saw_other_version_ = false;
  std::vector<const RdmaLibrary*> untried_libraries_;
  LinkMemory link_;
  // One of these is link_.channel, if it has any.
  Network::Channel* network_channel_ = nullptr;
  Proxy::Channel* proxy_channel_ = nullptr;
};

}  // namespace tensorferry::detail::moe
