#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "base/crypto.h"
#include "base/loop.h"
#include "net/doorway.h"
#include "net/message_socket.h"

// Both ends of a new connection prove that they hold the listener's secret, without sending it:
//   hello (version, incarnation, nonce) -> challenge (nonce, proof) -> greeting (proof, ...) -> welcome (...)
namespace tensorferry::detail {

inline constexpr uint32_t kWireVersion = 2;

struct Credentials {
  uint64_t incarnation = 0;
  Secret secret{};
};

using Nonce = std::array<uint8_t, 16>;

// The connecting side. Lives in the loop, and may be destroyed from its callbacks.
class Dialer {
 public:
  struct Callbacks {
    std::function<void(MessageSocket, Message welcome)> connected;
    std::function<void(const Error&, bool gone)> failed;  // See proves_peer_gone().
  };

  Dialer(Loop& loop, UniqueFd socket, const Credentials& credentials, Message greeting, Callbacks callbacks);

  bool has_connected() const { return stage_ != Stage::Hello; }

 private:
  enum class Stage : uint8_t { Hello, Challenge, Welcome };

  void on_event();
  bool send(std::string_view bytes, std::span<const int> files = {});
  std::optional<Message> advance();

  MessageSocket socket_;
  Credentials credentials_;
  Message greeting_;
  Callbacks callbacks_;
  Nonce nonce_ = random_value<Nonce>();
  Stage stage_ = Stage::Hello;
  Loop::Subscription watch_;
};

// The listening side. Lives in the loop, and drops callers that are wrong, garbled or silent.
class Acceptor {
 public:
  // Takes over a proven connection and answers with send_welcome(). What it throws goes back to the caller.
  using Admit = std::function<void(MessageSocket&, Message greeting)>;

  Acceptor(Loop& loop, const Log& log, UniqueFd listener, const Credentials& credentials, Admit admit);

  static void send_welcome(MessageSocket& socket, std::string_view bytes, std::span<const int> files);

 private:
  struct Caller {
    explicit Caller(UniqueFd fd) : socket(std::move(fd)) {}
    MessageSocket socket;
    TimePoint came_at = Clock::now();
    std::optional<Digest> expected_proof;
    Loop::Subscription watch;
    Loop::Subscription timer;
  };
  using Callers = std::list<Caller>;

  bool make_room();
  void greet(UniqueFd socket);
  void on_event(Callers::iterator caller);
  void challenge(Caller& caller, std::string_view hello) const;
  void drop(Callers::iterator caller, const Error& reason);

  Loop& loop_;
  Credentials credentials_;
  Admit admit_;
  Callers callers_;
  Doorway doorway_;
};

}  // namespace tensorferry::detail
