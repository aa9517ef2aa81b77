#include "net/doorway.h"

#include <sys/epoll.h>

#include "net/socket.h"

namespace tensorferry::detail {

Doorway::Doorway(Loop& loop, const Log& log, UniqueFd listener, std::function<void(UniqueFd)> on_caller)
    : loop_(loop),
      log_(log),
      listener_(std::move(listener)),
      on_caller_(std::move(on_caller)),
      watch_(loop.watch(listener_.get(), EPOLLIN, [this] { accept_all(); })) {}

Doorway::~Doorway() { hang_up(listener_.get()); }

void Doorway::accept_all() {
  const Outcome failure = attempt([this] {
    while (UniqueFd socket = accept_connection(listener_.get())) on_caller_(std::move(socket));
  });
  if (!failure) return;
  // The waiting connections raise no new event once descriptors are free again.
  log_(LogLevel::Warning, "{}", failure->what());
  retry_ = loop_.at(Clock::now() + 1s, [this] { accept_all(); });
}

// A port scan must not flood the log, and a caller that simply left is no news.
void Doorway::log_drop(const Error& reason) {
  constexpr unsigned kWarningsPerPeriod = 10;
  if (const TimePoint now = Clock::now(); now - counted_since_ > 10s) {
    counted_since_ = now;
    warnings_ = 0;
  }
  const bool warn = reason.code() != ErrorCode::PeerLost && warnings_ < kWarningsPerPeriod;
  warnings_ += warn ? 1 : 0;
  log_(warn ? LogLevel::Warning : LogLevel::Debug, "dropped a connection: {}", reason.what());
}

}  // namespace tensorferry::detail
