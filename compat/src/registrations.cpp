#include "registrations.h"

#include <sstream>

#include "status.h"

namespace tensorferry::nixl {
namespace {

MemoryType memory_type(nixl_mem_t type) {
  if (!is_storage(type)) return type == DRAM_SEG ? MemoryType::Dram : MemoryType::Vram;
  throw Refusal(NIXL_ERR_NOT_FOUND, nixlEnumStrings::memTypeStr(type) + " is reached only by the agent that owns it");
}

Refusal not_registered(nixl_mem_t type, const nixlBasicDesc& range) {
  std::ostringstream text;
  text << "the " << range.len << " bytes at 0x" << std::hex << range.addr << std::dec << " of "
       << nixlEnumStrings::memTypeStr(type) << ' ' << range.devId << " were not registered as one descriptor";
  return {NIXL_ERR_NOT_FOUND, text.str()};
}

}  // namespace

Registrations::Key Registrations::key_of(nixl_mem_t type, const nixlBasicDesc& range) {
  return {type, {range.addr, range.len, is_storage(type) ? range.devId : 0}};
}

// A transfer has only the device number to pick a file or an object by.
void Registrations::require_unambiguous(const Table& table, const Key& key, const Entry& entry) {
  const auto* opened = std::get_if<Opened>(&entry);
  if (opened == nullptr) return;
  const uint64_t device = key.second.devId;
  const auto first = table.lower_bound({key.first, {0, 0, device}});
  if (first == table.end() || first->first.first != key.first || first->first.second.devId != device) return;
  const auto* other = std::get_if<Opened>(&first->second);
  if (other == nullptr || other->name == opened->name) return;
  throw Refusal(NIXL_ERR_INVALID_PARAM, "the devId " + std::to_string(device) + " stands for " +
                                            in_quotes(other->stored.name()) + ", so " +
                                            in_quotes(opened->stored.name()) + " needs another");
}

Registrations::Entry Registrations::open(nixl_mem_t type, const nixlBlobDesc& entry, const nixlBackendH& backend) {
  if (is_storage(type)) return open_stored(agent_, backend, entry);
  return agent_.register_memory(reinterpret_cast<const void*>(entry.addr), entry.len, {.type = memory_type(type)});
}

void Registrations::close(Entry& entry) {
  if (const auto* region = std::get_if<Region>(&entry)) agent_.deregister(*region);
  if (const auto* opened = std::get_if<Opened>(&entry)) agent_.deregister(opened->stored);
  entry = std::monostate();
}

void Registrations::add(const nixl_reg_dlist_t& list, const nixlBackendH& backend) {
  Table added;
  try {
    for (const nixlBlobDesc& each : list)
      added.emplace(key_of(list.getType(), each), open(list.getType(), each, backend));
    const std::lock_guard lock(mutex_);
    for (const auto& [key, entry] : added) {
      require_unambiguous(added, key, entry);
      require_unambiguous(table_, key, entry);
    }
    table_.merge(added);
  } catch (...) {
    for (auto& [key, entry] : added) close(entry);
    throw;
  }
}

// Lists use the newest copy of a range, so the oldest goes first.
void Registrations::remove(const nixl_reg_dlist_t& list) {
  std::vector<Table::node_type> taken;
  std::unique_lock lock(mutex_);
  try {
    for (const nixlBlobDesc& entry : list) {
      const auto [oldest, end] = table_.equal_range(key_of(list.getType(), entry));
      if (oldest == end) throw not_registered(list.getType(), entry);
      taken.push_back(table_.extract(oldest));
    }
    lock.unlock();
    for (Table::node_type& node : taken) close(node.mapped());
  } catch (...) {
    if (!lock) lock.lock();
    for (; !taken.empty(); taken.pop_back()) {
      const auto front = table_.lower_bound(taken.back().key());
      table_.insert(front, std::move(taken.back()));
    }
    throw;
  }
}

std::vector<Region> Registrations::regions_of(const nixl_reg_dlist_t& list) {
  if (!list.isEmpty()) memory_type(list.getType());
  std::vector<Region> regions;
  const std::lock_guard lock(mutex_);
  for (const nixlBlobDesc& entry : list) {
    const auto [oldest, end] = table_.equal_range(key_of(list.getType(), entry));
    const Region* region = oldest == end ? nullptr : std::get_if<Region>(&std::prev(end)->second);
    if (region == nullptr) throw not_registered(list.getType(), entry);
    regions.push_back(*region);
  }
  return regions;
}

const Stored& Registrations::stored_covering(nixl_mem_t type, const nixlBasicDesc& range) const {
  const auto after = table_.upper_bound({type, {range.addr, SIZE_MAX, range.devId}});
  for (auto each = std::reverse_iterator(after); each != table_.rend(); ++each) {
    const auto& [its_type, registered] = each->first;
    if (its_type != type || registered.devId != range.devId) break;
    const auto* opened = std::get_if<Opened>(&each->second);
    // As in NIXL, a length of 0 registers all that follows.
    if (opened != nullptr && (registered.len == 0 || registered.covers(range))) return opened->stored;
  }
  throw not_registered(type, range);
}

PieceList Registrations::prepare(const std::optional<Peer>& peer, const nixl_xfer_dlist_t& list) {
  if (is_storage(list.getType()) && !peer) {
    std::vector<StoredRun> runs;
    std::unique_lock lock(mutex_);
    for (const nixlBasicDesc& range : list)
      runs.push_back({stored_covering(list.getType(), range), {range.addr, range.len}});
    lock.unlock();
    return agent_.prepare_stored(runs);
  }
  const MemoryType type = memory_type(list.getType());
  std::vector<Run> runs;
  runs.reserve(list.descCount());
  for (const nixlBasicDesc& range : list) runs.push_back({range.addr, range.len});
  return peer ? peer->prepare(runs, type) : agent_.prepare(runs, type);
}

}  // namespace tensorferry::nixl
