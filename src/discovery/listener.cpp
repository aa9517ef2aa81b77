#include "discovery/listener.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/limits.h"
#include "base/text.h"
#include "discovery/token.h"

namespace tensorferry::detail {
namespace {

constexpr auto kRetryInterval = 50ms;

// Moves the talk on as far as the socket allows. True when it is over and all has been sent.
bool converse(int socket, ListenerDialogue& dialogue, std::string& input, std::string& output, size_t& sent) {
  for (;;) {
    ssize_t moved = 0;
    if (sent < output.size()) {
      moved = send(socket, output.data() + sent, output.size() - sent, MSG_NOSIGNAL);
      sent += std::max<ssize_t>(moved, 0);
    } else if (dialogue.needed() == 0) {
      return true;
    } else {
      // The buffer grows with what arrives, not with what is claimed.
      const size_t had = input.size();
      input.resize(std::min(dialogue.needed(), had + 256 * kKiB));
      moved = recv(socket, input.data() + had, input.size() - had, 0);
      input.resize(had + std::max<ssize_t>(moved, 0));
    }
    if (moved < 0 && errno == EAGAIN) return false;
    if (moved <= 0) fail_connection(moved < 0 ? errno : 0);
    if (sent < output.size() || input.empty() || input.size() < dialogue.needed()) continue;
    output = dialogue.take(std::exchange(input, {}));
    sent = 0;
  }
}

std::string ask_once(const Config& config, const Endpoint& endpoint, ListenerVerb verb, const std::string& body,
                     TimePoint deadline) {
  const UniqueFd socket = connect_tcp(endpoint);
  CallerSide side(key_from_token(config.token), endpoint.is_loopback(), verb, body);
  std::string input;
  std::string output;
  size_t sent = 0;
  while (!converse(socket.get(), side, input, output, sent)) {
    if (Clock::now() >= deadline) fail(ErrorCode::Timeout, "it does not answer");
    pollfd ready{socket.get(), static_cast<short>(sent < output.size() ? POLLOUT : POLLIN), 0};
    poll(&ready, 1, kRetryInterval.count());
  }
  return side.reply();
}

}  // namespace

UniqueFd MetadataListener::open_socket(const Config& config, uint16_t& port) {
  Endpoint endpoint{address_to_bind(config.bind), port};
  UniqueFd socket = listen_tcp(endpoint);
  port = endpoint.port;
  return socket;
}

MetadataListener::MetadataListener(Loop& loop, const Log& log, const Config& config, UniqueFd socket,
                                   ListenerSide::Serve serve)
    : loop_(loop),
      config_(config),
      serve_(std::move(serve)),
      doorway_(loop, log, std::move(socket), std::bind_front(&MetadataListener::greet, this)) {}

void MetadataListener::greet(UniqueFd socket) {
  if (callers_.size() == Doorway::kMostCallers) {
    const auto unproven =
        std::find_if(callers_.begin(), callers_.end(), [](const Caller& each) { return !each.side.is_admitted(); });
    drop(unproven != callers_.end() ? unproven : callers_.begin(),
         {ErrorCode::LimitExceeded, "too many callers are waiting"});
  }
  const bool may_lack_token =
      Endpoint{peer_address(socket.get())}.is_loopback() || (config_.open_listener && config_.token.empty());
  const auto caller = callers_.emplace(callers_.end(), std::move(socket),
                                       ListenerSide(key_from_token(config_.token), may_lack_token, serve_));
  caller->timer = loop_.at(Clock::now() + Doorway::kPatience, [this, caller] {
    const Error silent(ErrorCode::Timeout, "the caller of the metadata listener stayed silent");
    if (!caller->side.is_admitted()) return drop(caller, silent);
    caller->timer = loop_.at(time_after(config_.timeout), [this, caller, silent] { drop(caller, silent); });
  });
  caller->watch = loop_.watch(caller->socket.get(), EPOLLIN | EPOLLOUT, [this, caller] { on_event(caller); });
}

void MetadataListener::on_event(std::list<Caller>::iterator caller) {
  bool is_over = false;
  const Outcome failure = attempt(
      [&] { is_over = converse(caller->socket.get(), caller->side, caller->input, caller->output, caller->sent); });
  if (const Outcome reason = caller->side.refusal() ? caller->side.refusal() : failure) return drop(caller, *reason);
  if (is_over) callers_.erase(caller);
}

void MetadataListener::drop(std::list<Caller>::iterator caller, const Error& reason) {
  doorway_.log_drop(reason);
  callers_.erase(caller);
}

std::string ask_listener(const Config& config, const std::string& address, ListenerVerb verb, const std::string& body,
                         Seconds timeout) {
  std::optional<Endpoint> endpoint = parse_endpoint(trim(address));
  if (!endpoint)
    fail(ErrorCode::InvalidArgument, "a listener's address has the form host:port, unlike {}", quote(address));
  const TimePoint deadline = time_after(timeout);
  endpoint->ip = resolve_bind_address(endpoint->ip);
  for (std::string reply;; std::this_thread::sleep_for(kRetryInterval)) {
    const Outcome failure =
        attempt([&] { reply = ask_once(config, *endpoint, verb, body, std::max(deadline, Clock::now() + 200ms)); });
    if (!failure) return reply;
    if (failure->code() != ErrorCode::PeerLost || Clock::now() >= deadline) {
      fail(failure->code(), "the metadata listener at {}: {}", endpoint->to_string(), failure->what());
    }
  }
}

}  // namespace tensorferry::detail
