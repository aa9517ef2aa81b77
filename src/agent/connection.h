#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "agent/metadata.h"
#include "paths/common/host_link.h"
#include "tensorferry/peer.h"

namespace tensorferry::detail {

// One attempt to reach a peer, and the routes that came of it. Lives in the loop.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  struct Events {
    Task changed;  // It became ready, or something that was pending is no longer.
    std::function<void(const Error&, bool gone)> lost;
    std::function<void(uint64_t next_expected, bool turned_away)> notice_ack;
  };

  struct Choice {
    Path path = Path::Local;
    Route* route = nullptr;
    std::optional<PathReport> passed_over;  // The fastest path that was meant for the plan and failed.
  };

  Connection(const Services& services, const Contact& self, const Contact& remote, Seconds timeout,
             uint64_t notice_sequence_id, Events events);

  void open();
  void close(const Error& reason);

  // Both are empty while the answer is pending. choose() throws if no path fits.
  std::optional<Choice> choose(const Plan& plan);
  std::optional<std::vector<PathReport>> probe(std::span<const RegionRef> remote_regions);

  // Null unless the connection is ready.
  Requester* notice_link() const;

 private:
  enum class Stage : uint8_t { Dialing, Ready, Closed };

  struct Candidate {
    Verdict verdict;  // Without a route, the reason why.
    std::unique_ptr<Route> route;
  };

  Candidate& candidate(Path path) { return candidates_.at(static_cast<size_t>(path)); }
  bool worth_trying(Path path) { return candidate(path).verdict.kind == Verdict::Kind::Usable; }
  Verdict first_look(Path path) const;
  void reject(std::span<const Path> paths, const Error& reason);

  void dial(const std::function<UniqueFd()>& connect, Message greeting,
            std::function<void(MessageSocket, Message)> connected,
            const std::function<void(const Error&, bool)>& failed);
  void dial_host();
  void open_host_routes(MessageSocket socket, Message welcome);
  void dial_tcp();
  void become_ready();
  std::shared_ptr<Requester> new_requester() const;
  void lose(const Error& reason, bool gone);

  const Services& services_;
  const Contact& self_;
  const Contact& remote_;
  Seconds timeout_;
  Greeting greeting_;
  Events events_;
  Stage stage_ = Stage::Dialing;
  std::unique_ptr<Dialer> dialer_;
  std::unique_ptr<HostLink> host_;
  std::shared_ptr<Requester> tcp_;
  std::array<Candidate, kPathsFastestFirst.size()> candidates_;
};

}  // namespace tensorferry::detail
