#include "moe/links/proxy.h"

#include <poll.h>
#include <sys/prctl.h>

#include <algorithm>

#include "base/crypto.h"
#include "base/thread.h"
#include "base/wire.h"
#include "moe/cpu/host.h"

namespace tensorferry::detail::moe {
namespace {

// Nothing announces a graph's replay, so the thread naps for a sixteenth of the time that it has been idle.
constexpr auto kSpin = 200us;
constexpr auto kShortestNap = 20us;
constexpr auto kLongestNap = 5ms;
constexpr auto kLongestGoodbye = 1s;

// The variables that give the process's own agent a listener reach this one too.
Config without_discovery(Config config) {
  config.listener_port.reset();
  config.etcd.clear();
  return config;
}

uint64_t* words_of(std::byte* inbox) { return reinterpret_cast<uint64_t*>(inbox); }

}  // namespace

Proxy::Proxy(const std::string& name, const Config& config, const Group& group, Backend& backend, const Log& log)
    : group_(group), backend_(backend), log_(log), agent_(name, without_discovery(config)) {
  agent_.notification_descriptor();  // Made here, where a failure can be reported.
  thread_ = start_thread("tf-proxy", [this] { work(); });
}

Proxy::~Proxy() {
  stopping_ = true;
  wakeup_.set();
  thread_.join();
  if (!attempt([this] { agent_.close(kLongestGoodbye); })) return;
  for (std::unique_ptr<Buffer>& buffer : unsafe_to_reuse_) [[maybe_unused]] const Buffer* kept = buffer.release();
}

std::unique_ptr<Proxy::Channel> Proxy::open() { return std::make_unique<Channel>(*this); }

void Proxy::wake() {
  if (napping_.exchange(false)) wakeup_.set();
}

void Proxy::work() {
  prctl(PR_SET_TIMERSLACK, 1000);
  for (TimePoint busy_at = Clock::now(); !stopping_;) {
    if (const Outcome failure = attempt([&] { busy_at = pass() ? Clock::now() : busy_at; })) {
      log_(LogLevel::Error, "the proxy failed: {}", failure->what());
    }
    const auto idle = Clock::now() - busy_at;
    if (idle < kSpin) {
      std::this_thread::yield();
      continue;
    }
    const timespec nap{0, std::clamp<std::chrono::nanoseconds>(idle / 16, kShortestNap, kLongestNap).count()};
    std::array<pollfd, 2> fds{{{wakeup_.get(), POLLIN, 0}, {agent_.notification_descriptor(), POLLIN, 0}}};
    napping_ = true;
    ppoll(fds.data(), fds.size(), &nap, nullptr);
    napping_ = false;
    if (fds[0].revents == 0) continue;
    wakeup_.clear();
    busy_at = Clock::now();
  }
}

bool Proxy::pass() {
  const std::vector<Notification> notifications = agent_.notifications();
  const std::lock_guard lock(mutex_);
  for (const Notification& notification : notifications) {
    WireReader reader(notification.message);
    const auto channel = channels_.find(reader.get<uint64_t>());
    const auto index = reader.get<uint32_t>();
    if (channel != channels_.end()) channel->second->accept(index, reader.get<uint64_t>());
  }
  bool busy = !notifications.empty();
  for (const auto& [id, channel] : channels_) busy |= channel->forward();
  return busy;
}

Proxy::Channel::Channel(Proxy& proxy)
    : proxy_(proxy),
      id_(random_value<uint64_t>()),
      inbox_(proxy.backend_.allocate_on_host(proxy.group_.inbox_bytes())),
      outbox_(proxy.backend_.allocate_on_host(proxy.group_.inbox_bytes())) {
  header_of(inbox()) = header_of(outbox()) = fresh_inbox_header(proxy.group_);
  std::copy_n(words_of(outbox()), kWords, forwarded_.begin());
  inbox_region_ = proxy.agent_.register_memory(inbox(), proxy.group_.inbox_bytes());
  outbox_region_ = proxy.agent_.register_memory(outbox(), proxy.group_.inbox_bytes(), {.read_only = true});
  const std::lock_guard lock(proxy.mutex_);
  proxy.channels_[id_] = this;
}

Proxy::Channel::~Channel() {
  {
    const std::lock_guard lock(proxy_.mutex_);
    proxy_.channels_.erase(id_);
  }
  for (const TimePoint deadline = time_after(kLongestGoodbye); Clock::now() < deadline;) {
    if (!forward() && running_.empty()) break;
    std::this_thread::sleep_for(100us);
  }
  if (peer_) attempt([this] { proxy_.agent_.remove_peer(*peer_); });
  for (auto [region, buffer] : {std::pair(inbox_region_, &inbox_), std::pair(outbox_region_, &outbox_)}) {
    if (attempt([this, &unused = region] { proxy_.agent_.deregister(unused, kLongestGoodbye); })) {
      proxy_.unsafe_to_reuse_.push_back(std::move(*buffer));
    }
  }
}

std::string Proxy::Channel::invitation() const {
  return WireWriter().put(id_).put(inbox_region_.address).put_raw(proxy_.agent_.metadata({&inbox_region_, 1})).take();
}

void Proxy::Channel::start(std::string_view invitation) {
  WireReader reader(invitation);
  const auto far_id = reader.get<uint64_t>();
  const auto far_inbox = reader.get<uint64_t>();
  const Peer peer = proxy_.agent_.add_peer(reader.get_raw(reader.remaining()));
  std::string reasons;
  bool usable = false;
  for (const PathReport& report : peer.paths()) {
    usable |= report.usable;
    reasons += fmt::format("; {}: {}", to_string(report.path), report.reason);
  }
  const std::lock_guard lock(proxy_.mutex_);
  peer_ = peer;
  far_id_ = far_id;
  far_inbox_ = far_inbox;
  if (!usable) fail(ErrorCode::NoPath, "the proxy has no path to it{}", reasons);
}

bool Proxy::Channel::forward() {
  if (!peer_ || ended_) return false;
  bool busy = false;
  if (const Outcome failure = attempt([&] { busy = forward_changes(); })) {
    proxy_.log_(LogLevel::Info, "the proxy lost {}: {}", quote(peer_->name()), failure->what());
    ended_ = true;
    running_.clear();
    accept(kFarewell, static_cast<uint64_t>(RankState::Gone));
  }
  return busy;
}

bool Proxy::Channel::forward_changes() {
  // Read first and sent last, so that it overtakes no message.
  const uint64_t farewell = Host::load_acquire(words_of(outbox()) + kFarewell);
  bool busy = std::erase_if(running_, [](const Transfer& transfer) { return transfer.poll(); }) > 0;
  for (uint32_t index = 0; index < kFarewell; ++index) {
    const uint64_t value = Host::load_acquire(words_of(outbox()) + index);
    if (value == forwarded_[index]) continue;
    forward_word(index, value);
    busy = true;
  }
  if (farewell != forwarded_[kFarewell] && running_.empty()) forward_word(kFarewell, farewell);
  return busy;
}

// A word travels as a notification, which follows the last byte of its transfer and cannot be torn.
void Proxy::Channel::forward_word(uint32_t index, uint64_t value) {
  forwarded_[index] = value;
  std::string word = WireWriter().put(far_id_).put(index).put(value).take();
  const Group& group = proxy_.group_;
  if (index >= group.banks) return peer_->notify(std::move(word));
  std::byte* message = outbox() + group.offset_of(index);
  const uint64_t bytes = std::min(message_header(message).bytes, group.message_bytes);
  const Run near{reinterpret_cast<uint64_t>(message), bytes};
  const Run far{far_inbox_ + group.offset_of(index), bytes};
  running_.push_back(
      proxy_.agent_.make_transfer(Direction::Write, proxy_.agent_.prepare({&near, 1}), peer_->prepare({&far, 1})));
  // How long a peer may take is for the halves to decide.
  running_.back().post({.notification = std::move(word), .deadline = Seconds(std::numeric_limits<double>::infinity())});
}

void Proxy::Channel::accept(uint32_t index, uint64_t value) const {
  if (index == kFarewell && value != static_cast<uint64_t>(RankState::Mismatched)) {
    value = static_cast<uint64_t>(RankState::Gone);
  }
  if (index < kWords) Host::store_release(words_of(inbox()) + index, value);
}

}  // namespace tensorferry::detail::moe
