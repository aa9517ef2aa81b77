// The embedded store. A TCP connection starts with the handshake of net/handshake.h, whose secret is derived from the
// token, and then carries one request and one reply at a time.
#include <poll.h>
#include <sys/epoll.h>

#include <atomic>
#include <list>
#include <map>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/wire.h"
#include "moe/links/etcd_store.h"
#include "moe/waiting.h"
#include "net/handshake.h"
#include "net/message_socket.h"
#include "net/socket.h"
#include "platform/host.h"
#include "tensorferry/moe/store.h"

namespace tensorferry::moe {
namespace {

using detail::Clock;
using detail::error_from;
using detail::fail;
using detail::Loop;
using detail::MaybeError;
using detail::MessageSocket;
using detail::TimePoint;
using detail::WireReader;
using detail::WireWriter;
using detail::moe::Interrupts;
using namespace std::chrono_literals;

constexpr size_t kMostKeys = 1 << 20;  // While ranks connect, each has a few keys for each of the others.
constexpr size_t kMostClients = 4096;
constexpr size_t kMostEntryBytes = MessageSocket::kMaxBytes - 192;

// The store's first protocol had no handshake. Its clients start each request with this byte, and its servers answer
// a hello with this sentence.
constexpr uint8_t kFirstVersion = 1;
constexpr std::string_view kRefusalOfFirstVersion = "the store speaks another version";

enum class Verb : uint8_t { Set, Get, Remove };

[[noreturn]] void refuse_first_version(const char* older, const char* newer) {
  fail(ErrorCode::Refused, "{} speaks version {} of the store's protocol and {} version {}; upgrade TensorFerry for {}",
       older, kFirstVersion, newer, detail::kWireVersion, older);
}

// A store's address has no incarnation, so that it still holds when the store restarts with the same token and port.
detail::Credentials credentials_for(const std::string& token) {
  return {.incarnation = 0, .secret = detail::sha256("TensorFerry store " + token)};
}

// What ends the waits of one call: its deadline, and Ctrl-C.
struct CallLimits {
  TimePoint deadline = detail::moe::StoreDeadline::of_call();
  Interrupts interrupts;

  void wait_for(const MessageSocket& socket, int16_t event) {
    if (Clock::now() > deadline) fail(ErrorCode::Timeout, "it does not answer");
    pollfd watched{socket.fd(), event, 0};
    poll(&watched, 1, Interrupts::kPeriod / 1ms);
    interrupts.check();
  }
};

// It waits on the calling thread and has none of its own, so it also works in a forked child.
class Client final : public Store {
 public:
  explicit Client(const std::string& address) {
    const size_t at = address.rfind('@');
    const auto server = at == std::string::npos ? std::nullopt : detail::parse_endpoint(address.substr(at + 1));
    if (!server) fail(ErrorCode::InvalidArgument, "a store's address has the form token@host:port or etcd://host:port");
    credentials_ = credentials_for(address.substr(0, at));
    server_ = *server;
  }

  ~Client() override { delete idle_.load(); }

  void set(const std::string& key, const std::string& value) override { call(Verb::Set, key, value); }
  std::optional<std::string> get(const std::string& key) override { return call(Verb::Get, key, {}); }
  void remove(const std::string& key) override { call(Verb::Remove, key, {}); }

 private:
  // Every request can be repeated, and the server may still be starting or be full.
  std::optional<std::string> call(Verb verb, const std::string& key, const std::string& value) {
    if (key.size() + value.size() > kMostEntryBytes) {
      fail(ErrorCode::LimitExceeded, "a key and its value have {} bytes; the limit is {}", key.size() + value.size(),
           kMostEntryBytes);
    }
    const std::string request = WireWriter().put(verb).put_string(key).put_raw(value).take();
    CallLimits limits;
    std::string reply;
    while (const MaybeError failure = error_from([&] { reply = round_trip(request, limits); })) {
      const bool may_pass = failure->code() == ErrorCode::PeerLost || failure->code() == ErrorCode::Busy;
      if (!may_pass || Clock::now() > limits.deadline) {
        fail(detail::kind_of(*failure), "cannot reach the store at {}:{}: {}", detail::quote(server_.ip), server_.port,
             failure->what());
      }
      ++failures_;
      std::this_thread::sleep_for(Interrupts::kPeriod);
      limits.interrupts.check();
    }
    WireReader reader(reply);
    if (const MaybeError refusal = reader.get_status()) throw Error(*refusal);
    if (!reader.get_flag()) return std::nullopt;
    return std::string(reader.get_raw(reader.remaining()));
  }

  // A connection is kept only after a whole reply, so one that failed or was interrupted is never used again.
  std::string round_trip(const std::string& request, CallLimits& limits) {
    std::unique_ptr<MessageSocket> connection(idle_.exchange(nullptr));
    if (!connection || connection->fd() < 0) connection = connect(limits);  // A forked child has closed its parent's.
    MessageSocket& socket = *connection;
    while (!socket.try_send(request)) limits.wait_for(socket, POLLOUT);
    for (;; limits.wait_for(socket, POLLIN)) {
      auto reply = socket.receive();
      if (!reply) continue;
      delete idle_.exchange(connection.release());
      return std::move(reply->bytes);
    }
  }

  std::unique_ptr<MessageSocket> connect(CallLimits& limits) const {
    const std::vector<std::string> ips = detail::resolve_addresses(server_.ip);
    detail::ClientHandshake handshake(detail::connect_tcp({ips[failures_ % ips.size()], server_.port}), credentials_,
                                      {});
    while (!advance(handshake)) limits.wait_for(handshake.socket(), handshake.has_connected() ? POLLIN : POLLOUT);
    return std::make_unique<MessageSocket>(std::move(handshake.socket()));
  }

  // The handshake's errors speak of agents and their metadata, so this puts them in a store's terms.
  static bool advance(detail::ClientHandshake& handshake) {
    try {
      return handshake.advance().has_value();
    } catch (const detail::WrongSecret&) {
      fail(ErrorCode::Refused, "the store has another token");
    } catch (const Error& error) {
      if (error.code() == ErrorCode::Stale) fail(ErrorCode::Refused, "a transfer agent listens there, not a store");
      if (error.what() == kRefusalOfFirstVersion) refuse_first_version("the store", "this client");
      throw;
    }
  }

  detail::Credentials credentials_;
  detail::Endpoint server_;                    // Its host is resolved for each connection.
  std::atomic<size_t> failures_{0};            // Each moves on to the next of the host's addresses.
  std::atomic<MessageSocket*> idle_{nullptr};  // A call takes it out, so there is no lock for a fork to inherit.
};

}  // namespace

class StoreServer::Service {
 public:
  Service(const std::string& bind, uint16_t port, std::string token) {
    detail::Endpoint endpoint{detail::resolve_bind_address(bind), port};
    detail::UniqueFd listener = detail::listen_tcp(endpoint);
    if (detail::is_wildcard(endpoint.ip)) endpoint.ip = detail::outward_address();
    if (endpoint.ip.empty()) endpoint.ip = "127.0.0.1";
    if (token.empty()) {
      token = fmt::format("{:016x}{:016x}", detail::random_value<uint64_t>(), detail::random_value<uint64_t>());
    }
    address = token + "@" + endpoint.to_string();
    loop_.call([&] {
      acceptor_.emplace(loop_, log_, std::move(listener), credentials_for(token),
                        std::bind_front(&Service::admit, this), check_hello);
    });
  }

  ~Service() { loop_.stop(); }

  std::string address;
  const uint64_t forks = detail::fork_count();

 private:
  struct Connection {
    MessageSocket socket;
    Loop::Subscription watch = {};
  };
  using Connections = std::list<Connection>;

  static void check_hello(std::string_view hello) {
    if (hello.starts_with(char{kFirstVersion})) refuse_first_version("this client", "the store");
  }

  void admit(MessageSocket& socket, const detail::Message& /*request*/) {
    if (connections_.size() >= kMostClients) fail(ErrorCode::Busy, "the store is full, with {} clients", kMostClients);
    detail::tune_tcp(socket.fd());
    detail::Acceptor::send_connect_reply(socket, {}, {});
    Connections admitted;  // It joins the others once nothing can fail any more.
    const auto connection = admitted.insert(admitted.end(), {std::move(socket)});
    connection->watch = loop_.watch(connection->socket.fd(), EPOLLIN, [this, connection] {
      if (error_from([&] { answer(connection->socket); })) connections_.erase(connection);
    });
    connections_.splice(connections_.end(), admitted);
  }

  void answer(MessageSocket& socket) {
    while (const auto request = socket.receive()) {
      WireReader reader(request->bytes);
      std::optional<std::string> value;
      const MaybeError refusal = error_from([&] { value = carry_out(reader); });
      socket.send(WireWriter().put_status(refusal).put_flag(value.has_value()).put_raw(value.value_or("")).take());
    }
  }

  std::optional<std::string> carry_out(WireReader& request) {
    const auto verb = request.get<Verb>();
    const std::string key(request.get_string(kMostEntryBytes));
    const auto found = entries_.find(key);
    if (verb == Verb::Get && found != entries_.end()) return found->second;
    if (verb == Verb::Remove) entries_.erase(key);
    if (verb == Verb::Set) {
      if (found == entries_.end() && entries_.size() >= kMostKeys) {
        fail(ErrorCode::LimitExceeded, "the store is full, with {} keys", kMostKeys);
      }
      entries_[key] = request.get_raw(request.remaining());
    }
    return std::nullopt;
  }

  const detail::Log log_{"store", LogLevel::Error};  // A client that is refused gets the reason, and reports it.
  Loop loop_{log_, "tf-store"};
  std::map<std::string, std::string> entries_;
  Connections connections_;
  std::optional<detail::Acceptor> acceptor_;
};

StoreServer::StoreServer(const std::string& bind, uint16_t port, const std::string& token)
    : service_(std::make_unique<Service>(bind, port, token)) {}

StoreServer::~StoreServer() {
  // A forked child must not stop its parent's thread, and has none to wait for.
  if (service_->forks != detail::fork_count()) [[maybe_unused]]
    const Service* kept = service_.release();
}

const std::string& StoreServer::address() const { return service_->address; }

std::shared_ptr<Store> open_store(const std::string& address) {
  constexpr std::string_view kEtcd = "etcd://";
  if (address.starts_with(kEtcd)) return detail::moe::open_etcd_store(address.substr(kEtcd.size()));
  return std::make_shared<Client>(address);
}

}  // namespace tensorferry::moe
