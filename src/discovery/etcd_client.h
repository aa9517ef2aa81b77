#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"

namespace tensorferry::detail {

// The calls of etcd's v3 API that discovery needs, for one thread at a time. Each tries the endpoints in turn until
// the deadline.
class EtcdClient {
 public:
  struct Entry {
    std::string key;
    std::string value;
    int64_t lease = 0;
    int64_t revision = 0;
  };

  struct Listing {
    std::vector<Entry> entries;
    int64_t revision = 0;
  };

  enum class Scope : uint8_t { Key, Prefix };

  // Returns whether to go on watching.
  using OnEvent = std::function<bool(const Entry&, bool deleted)>;

  virtual ~EtcdClient() = default;

  virtual int64_t grant(Seconds ttl) = 0;
  // False if etcd no longer knows the lease.
  virtual bool keep_alive(int64_t lease) = 0;
  virtual void revoke(int64_t lease) = 0;

  virtual void put(const Entry& entry) = 0;
  // Puts all, if the first one's key is still at its `revision`, where 0 means absent; else none.
  virtual bool put_if_unchanged(const std::vector<Entry>& entries) = 0;
  virtual Listing get(const std::string& key, Scope scope) = 0;
  virtual void remove(const std::string& key) = 0;

  // Reports what happens after `revision`, until the deadline or until `wakeup` is readable. Throws, without trying
  // again, if events may have been missed.
  virtual void watch(const std::string& prefix, int64_t revision, int wakeup, const OnEvent& on_event) = 0;

  TimePoint deadline;
  int interrupt = -1;  // While this descriptor is readable, calls fail instead of waiting.
};

// `endpoints` is a list of URLs or of host:port. Nothing is contacted yet.
std::unique_ptr<EtcdClient> make_etcd_client(const std::string& endpoints);

}  // namespace tensorferry::detail
