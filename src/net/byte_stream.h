#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>

#include "base/thread.h"

namespace tensorferry::detail {

// An ordered, two-way stream that never blocks. It lives in the loop.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Both return the bytes they moved, 0 if they would have to wait. Only receive() reports a lost peer, and only
  // after its last byte, so that nothing it sent is dropped.
  virtual size_t send(std::span<const iovec> spans) = 0;
  virtual size_t receive(std::span<const iovec> spans) = 0;

  // Asks for a call of `on_ready` when there is something to receive or, if `sending`, room to send. False if
  // there already is.
  virtual bool prepare_to_sleep(bool sending) = 0;

  Task on_ready;
};

}  // namespace tensorferry::detail
