#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorferry::detail::moe {

// A link whose outbox is this rank's own memory, from which a thread forwards to the peer's inbox.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual std::byte* inbox() const = 0;
  virtual std::byte* outbox() const = 0;

  // For after the close reason is in the outbox. Undelivered: the peer may lack a message. Unanswered: only the
  // exchange of close messages is left.
  enum class CloseState : uint8_t { Undelivered, Unanswered, Closed };
  virtual CloseState close_state() const = 0;
};

}  // namespace tensorferry::detail::moe
