#include "discovery/etcd_directory.h"

#include "base/text.h"
#include "discovery/token.h"

namespace tensorferry::detail {
namespace {

constexpr std::string_view kSealedMark = "TFSE";
constexpr auto kFetchInterval = 50ms;
constexpr auto kLongestGoodbye = 1s;

std::string without_slashes(const std::string& name) {
  std::string escaped;
  for (const char c : name) escaped += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  return escaped;
}

std::string key_of(const std::string& anchor, const std::string& label) {
  if (label.empty()) fail(ErrorCode::InvalidArgument, "metadata in etcd needs a label");
  return anchor + without_slashes(label);
}

}  // namespace

EtcdDirectory::EtcdDirectory(const Config& config, const Log& log, const std::string& own_name,
                             uint64_t own_incarnation, Events events)
    : log_(log),
      prefix_(config.etcd_prefix + "/"),
      ttl_(config.etcd_ttl),
      key_(key_from_token(config.token)),
      own_anchor_(anchor_of(own_name)),
      own_incarnation_(std::to_string(own_incarnation)),
      events_(std::move(events)),
      session_(config.etcd, ttl_, log,
               {std::bind_front(&EtcdDirectory::restore, this), std::bind_front(&EtcdDirectory::follow, this)}) {}

std::string EtcdDirectory::anchor_of(const std::string& name) const { return prefix_ + without_slashes(name) + "/"; }

void EtcdDirectory::publish(const std::string& label, const std::string& blob, Seconds timeout) {
  const std::string key = key_of(own_anchor_, label);
  const std::string value = key_ ? std::string(kSealedMark) + seal(*key_, key, blob) : blob;
  session_.call_with_lease(time_after(timeout), [&](EtcdClient& client, int64_t lease) {
    client.put({key, value, lease});
    client.put({own_anchor_, own_incarnation_, lease});
    published_[key] = value;
  });
}

void EtcdDirectory::withdraw(Seconds timeout) {
  session_.give_up_lease(time_after(timeout), [this] { published_.clear(); });
}

// A later start may have taken the name while this one was frozen or cut off, and must keep it.
bool EtcdDirectory::restore(EtcdClient& client, int64_t lease) {
  if (published_.empty()) return true;
  if (!client.put_if_absent({own_anchor_, own_incarnation_, lease})) {
    const EtcdClient::Listing holder = client.get(own_anchor_, EtcdClient::Scope::Key);
    if (holder.entries.empty() || holder.entries.front().value != own_incarnation_) return false;
    client.put({own_anchor_, own_incarnation_, lease});
  }
  for (const auto& [key, value] : published_) client.put({key, value, lease});
  return true;
}

std::optional<EtcdDirectory::Presence> EtcdDirectory::presence_in(const EtcdClient::Listing& listing,
                                                                  const std::string& anchor) {
  Presence presence;
  if (listing.entries.empty() || listing.entries.front().key != anchor) return std::nullopt;
  const EtcdClient::Entry& head = listing.entries.front();
  if (!parse_number(head.value, presence.incarnation)) return std::nullopt;
  for (const EtcdClient::Entry& entry : listing.entries) {
    if (entry.lease == head.lease) presence.by_key[entry.key] = entry;  // Others are an earlier start's.
  }
  return presence;
}

std::string EtcdDirectory::open_blob(const EtcdClient::Entry& entry) const {
  if (entry.value.starts_with(kSealedMark) != key_.has_value()) {
    fail(ErrorCode::Refused, "{} was published {} a token, and this agent has {}", quote(entry.key),
         key_ ? "without" : "with", key_ ? "one" : "none");
  }
  return key_ ? unseal(*key_, entry.key, std::string_view(entry.value).substr(kSealedMark.size())) : entry.value;
}

void EtcdDirectory::fetch(const std::string& name, const std::string& label, Seconds timeout,
                          const std::function<void(std::string_view)>& take) {
  const std::string anchor = anchor_of(name);
  const std::string key = key_of(anchor, label);
  std::optional<Presence> presence;
  for (const TimePoint deadline = time_after(timeout);; std::this_thread::sleep_for(kFetchInterval)) {
    if (closed_) fail(ErrorCode::Released, "the agent is closed");
    session_.call(deadline, [&](EtcdClient& client) {
      presence = presence_in(client.get(anchor, EtcdClient::Scope::Prefix), anchor);
    });
    if (presence && presence->by_key.contains(key)) break;
    if (Clock::now() >= deadline)
      fail(ErrorCode::Timeout, "{} did not appear in etcd within {} s", quote(key), timeout.count());
  }
  const EtcdClient::Entry& entry = presence->by_key.at(key);
  take(open_blob(entry));
  const std::lock_guard lock(mutex_);
  Followed& followed = followed_.try_emplace(anchor, Followed{name}).first->second;
  followed.incarnation = presence->incarnation;
  followed.revision_by_key[key] = entry.revision;
  to_read_.insert(anchor);
  session_.wake();
}

void EtcdDirectory::stop_following(const std::string& name) {
  const std::lock_guard lock(mutex_);
  followed_.erase(anchor_of(name));
}

bool EtcdDirectory::follow(EtcdClient& client, int wakeup) {
  int64_t revision = std::exchange(revision_, 0);  // So that a failure below has everything read again.
  std::set<std::string> anchors;
  {
    const std::lock_guard lock(mutex_);
    anchors.swap(to_read_);
    if (followed_.empty()) return false;
    for (const auto& [anchor, followed] : followed_) {
      if (revision == 0 || followed.missing_since) anchors.insert(anchor);
    }
  }
  for (const std::string& anchor : anchors) {
    const EtcdClient::Listing listing = client.get(anchor, EtcdClient::Scope::Prefix);
    if (revision == 0) revision = listing.revision;
    reconcile(anchor, listing);
  }
  client.watch(prefix_, revision, wakeup, [&](const EtcdClient::Entry& entry, bool deleted) {
    revision = entry.revision;
    const std::string anchor = entry.key.substr(0, entry.key.rfind('/') + 1);
    const std::lock_guard lock(mutex_);
    const auto followed = followed_.find(anchor);
    if (followed == followed_.end()) return true;
    if (entry.key == anchor) followed->second.was_deleted = deleted;
    to_read_.insert(anchor);
    return false;
  });
  revision_ = revision;
  return true;
}

void EtcdDirectory::reconcile(const std::string& anchor, const EtcdClient::Listing& listing) {
  const std::optional<Presence> presence = presence_in(listing, anchor);
  std::unique_lock lock(mutex_);
  const auto found = followed_.find(anchor);
  if (found == followed_.end()) return;
  Followed& followed = found->second;
  const std::string name = followed.name;
  const uint64_t known = followed.incarnation;
  if (!presence) {
    // Keys that vanish without an event went with etcd's data, and their agent needs time to put them back.
    if (!followed.missing_since) followed.missing_since = Clock::now();
    if (!followed.was_deleted && Clock::now() - *followed.missing_since < ttl_) return;
    followed_.erase(found);
    lock.unlock();
    return events_.gone(name, known);
  }
  const bool was_missing = std::exchange(followed.missing_since, std::nullopt).has_value();
  followed.incarnation = presence->incarnation;
  std::vector<const EtcdClient::Entry*> changed;
  for (auto& [key, revision] : followed.revision_by_key) {
    const auto entry = presence->by_key.find(key);
    if (entry == presence->by_key.end()) continue;
    const bool is_new = std::exchange(revision, entry->second.revision) != entry->second.revision;
    if (is_new || was_missing || known != presence->incarnation) changed.push_back(&entry->second);
  }
  lock.unlock();
  for (const EtcdClient::Entry* entry : changed) {
    if (const Outcome failure = attempt([&] { events_.changed(name, open_blob(*entry)); })) {
      log_(LogLevel::Warning, "new metadata of {} in etcd is ignored: {}", quote(name), failure->what());
    }
  }
  if (known != presence->incarnation) events_.gone(name, known);
}

void EtcdDirectory::close() {
  if (closed_.exchange(true)) return;
  session_.stop();
  if (const Outcome failure = attempt([this] { withdraw(kLongestGoodbye); })) {
    log_(LogLevel::Info, "the agent stays in etcd until its lease runs out: {}", failure->what());
  }
}

}  // namespace tensorferry::detail
