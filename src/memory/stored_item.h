#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "base/error.h"
#include "base/log.h"

namespace tensorferry::detail {

class StorageLane;

// A registered file or object. Its path knows how to reach it.
class StoredItem {
 public:
  enum class Kind : uint8_t { File, Object };

  StoredItem(Kind item_kind, std::string item_name) : kind(item_kind), name(std::move(item_name)) {}
  virtual ~StoredItem() = default;

  // Lets go of what it holds, once it is revoked and has no users.
  virtual void release() {}

  std::string describe() const { return fmt::format("the {} {}", kind == Kind::File ? "file" : "object", quote(name)); }
  Error deregistered() const { return make_error(ErrorCode::Stale, "{} was deregistered", describe()); }
  void require_registered() const {
    if (revoked) throw deregistered();
  }

  const Kind kind;
  const std::string name;
  // Set before it is handed out.
  uint64_t agent_incarnation = 0;
  StorageLane* lane = nullptr;
  bool read_only = false;
  // A job counts itself and then reads the flag; deregistration sets the flag and then reads the count.
  std::atomic<bool> revoked{false};
  std::atomic<uint32_t> users{0};
};

using StoredRef = std::shared_ptr<StoredItem>;

}  // namespace tensorferry::detail
