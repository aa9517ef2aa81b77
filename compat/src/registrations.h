#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "nixl_descriptors.h"
#include "storage.h"
#include "tensorferry/agent.h"

namespace tensorferry::nixl {

// Remembers the regions, files and objects behind descriptors, since NIXL names a registration by its range alone.
class Registrations {
 public:
  explicit Registrations(Agent& agent) : agent_(agent) {}

  void add(const nixl_reg_dlist_t& list, const nixlBackendH& backend);
  void remove(const nixl_reg_dlist_t& list);
  std::vector<Region> regions_of(const nixl_reg_dlist_t& list);

  // For the agent's own memory and storage there is no `peer`.
  PieceList prepare(const std::optional<Peer>& peer, const nixl_xfer_dlist_t& list);

 private:
  // The device number of memory is 0, because engines fill it loosely.
  using Key = std::pair<nixl_mem_t, nixlBasicDesc>;
  // Nothing once deregistered by a call that failed at a later entry, so that the call can be repeated.
  using Entry = std::variant<std::monostate, Region, Opened>;
  using Table = std::multimap<Key, Entry>;

  static Key key_of(nixl_mem_t type, const nixlBasicDesc& range);
  static void require_unambiguous(const Table& table, const Key& key, const Entry& entry);
  Entry open(nixl_mem_t type, const nixlBlobDesc& entry, const nixlBackendH& backend);
  void close(Entry& entry);
  const Stored& stored_covering(nixl_mem_t type, const nixlBasicDesc& range) const;

  Agent& agent_;
  std::mutex mutex_;
  Table table_;  // Equal keys are oldest first.
};

}  // namespace tensorferry::nixl
