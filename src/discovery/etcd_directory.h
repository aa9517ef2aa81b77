#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/crypto.h"
#include "discovery/etcd_session.h"

namespace tensorferry::detail {

// Agents' metadata in etcd. `<prefix>/<agent>/` tells which start of the agent has the name, and
// `<prefix>/<agent>/<label>` holds a blob, all under the agent's lease. Thread-safe.
class EtcdDirectory {
 public:
  // Called on the directory's thread, about the agents that were fetched.
  struct Events {
    std::function<void(const std::string& name, std::string_view blob)> changed;
    std::function<void(const std::string& name, uint64_t incarnation)> gone;
  };

  struct Start {
    uint64_t incarnation = 0;
    int64_t wall_clock = 0;
  };

  EtcdDirectory(const Config& config, const Log& log, const std::string& own_name, Start own_start, Events events);

  // Throws ErrorCode::Stale while a later start has the name.
  void publish(const std::string& label, const std::string& blob, Seconds timeout);
  void withdraw(Seconds timeout);

  // Waits for the blob, gives it to `take`, and then follows it until its agent is gone. If `take` finds it stale, a
  // later start has yet to publish, and the wait goes on.
  void fetch(const std::string& name, const std::string& label, Seconds timeout,
             const std::function<void(std::string_view)>& take);
  void stop_following(const std::string& name);

  void close();

 private:
  // What one start of an agent has published.
  struct Presence {
    uint64_t incarnation = 0;
    std::map<std::string, EtcdClient::Entry> by_key;
  };

  struct Followed {
    std::string name;
    uint64_t incarnation = 0;
    std::map<std::string, int64_t> revision_by_key = {};
    std::optional<TimePoint> missing_since = {};
    bool was_deleted = false;
  };

  std::string anchor_of(const std::string& name) const;
  static std::optional<Presence> presence_in(const EtcdClient::Listing& listing, const std::string& anchor);
  std::string open_blob(const EtcdClient::Entry& entry) const;
  bool restore(EtcdClient& client, int64_t lease);
  bool follow(EtcdClient& client, int wakeup);
  void reconcile(const std::string& anchor, const EtcdClient::Listing& listing);
  void take_change(const std::string& name, const EtcdClient::Entry& entry, std::optional<uint64_t> replaced);

  const Log& log_;
  const std::string prefix_;
  const Seconds ttl_;
  const std::optional<Secret> key_;
  const std::string own_anchor_;
  const Start own_start_;
  const std::string own_anchor_value_;
  const Events events_;
  std::map<std::string, std::string> published_;  // Under the session's lock.
  std::atomic<bool> closed_{false};

  std::mutex mutex_;
  std::map<std::string, Followed> followed_;  // By anchor.
  std::set<std::string> to_read_;
  // The thread's own. Each followed agent was read at this revision or later, or is to be read; 0 means all are.
  int64_t revision_ = 0;

  EtcdSession session_;
};

}  // namespace tensorferry::detail
