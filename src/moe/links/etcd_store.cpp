#include "moe/links/etcd_store.h"

#include "discovery/etcd_session.h"
#include "discovery/token.h"

namespace tensorferry::detail::moe {
namespace {

constexpr auto kPatience = 30s;

// The lease is left to run out, since a peer may have yet to read the last word of a rank that has closed.
class EtcdStore final : public tensorferry::moe::Store {
 public:
  explicit EtcdStore(const Config& config)
      : prefix_(config.etcd_prefix + "-moe/"),
        key_(key_from_token(config.token)),
        log_("store", config.log),
        session_(config.etcd, config.etcd_ttl, log_, {}) {}

  void set(const std::string& key, const std::string& value) override {
    session_.call_with_lease(time_after(kPatience), [&](EtcdClient& client, int64_t lease) {
      client.put({prefix_ + key, key_ ? seal(*key_, key, value) : value, lease});
    });
  }

  std::optional<std::string> get(const std::string& key) override {
    EtcdClient::Listing listing;
    session_.call(time_after(kPatience),
                  [&](EtcdClient& client) { listing = client.get(prefix_ + key, EtcdClient::Scope::Key); });
    if (listing.entries.empty()) return std::nullopt;
    return key_ ? unseal(*key_, key, listing.entries.front().value) : listing.entries.front().value;
  }

  void remove(const std::string& key) override {
    session_.call(time_after(kPatience), [&](EtcdClient& client) { client.remove(prefix_ + key); });
  }

 private:
  const std::string prefix_;
  const std::optional<Secret> key_;
  const Log log_;
  EtcdSession session_;
};

}  // namespace

std::shared_ptr<tensorferry::moe::Store> open_etcd_store(const std::string& endpoints) {
  Config config = Config::from_environment();
  if (!endpoints.empty()) config.etcd = endpoints;
  return std::make_shared<EtcdStore>(config);
}

}  // namespace tensorferry::detail::moe
