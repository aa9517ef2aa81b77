#include "rdma/window_server.h"

#include "rdma/window_messages.h"

namespace tensorferry::detail {
namespace {

void answer_writer(const std::weak_ptr<FramedLink>& link, uint64_t id, const MaybeError& failure,
                   std::string_view grant = {}) {
  if (const auto open = link.lock())
    open->send_message(WireWriter().put(WindowMessage::Answer).put(id).put_status(failure).put_raw(grant).bytes());
}

}  // namespace

class WindowServer::Handler final : public MessageHandler {
 public:
  Handler(std::shared_ptr<WindowServer> server, const std::shared_ptr<FramedLink>& link)
      : server_(std::move(server)), link_(link) {}

  void on_message(std::string_view bytes) override {
    WireReader reader(bytes);
    const auto type = reader.get<WindowMessage>();
    const Grants::key_type key{this, reader.get<uint64_t>()};
    const auto grant = server_->grants_.find(key);
    if (type == WindowMessage::Close) {
      if (grant != server_->grants_.end()) server_->end(grant, {});
    } else if (type != WindowMessage::Open || grant != server_->grants_.end()) {
      fail(ErrorCode::Refused, "an unexpected message arrived");
    } else if (const MaybeError failure = error_from([&] { open(key, reader); })) {
      answer_writer(link_, key.second, failure);
    }
  }

  void on_close(const Error& /*reason*/, std::unique_ptr<ByteStream> /*stream*/) override {
    for (auto grant = first(); grant != last();) grant = server_->end(grant, {});
  }

 private:
  Grants::iterator first() const { return server_->grants_.lower_bound({this, 0}); }
  Grants::iterator last() const { return server_->grants_.upper_bound({this, UINT64_MAX}); }

  void open(const Grants::key_type& key, WireReader& request) const {
    if (static_cast<size_t>(std::distance(first(), last())) == kMostWindowRequests)
      fail(ErrorCode::LimitExceeded, "an agent may have {} device links to one peer", kMostWindowRequests);
    server_->open(key, link_, request);
  }

  const std::shared_ptr<WindowServer> server_;
  const std::weak_ptr<FramedLink> link_;
};

std::shared_ptr<MessageHandler> WindowServer::serve(const std::shared_ptr<FramedLink>& link) {
  return std::make_shared<Handler>(shared_from_this(), link);
}

void WindowServer::open(const Grants::key_type& key, const std::weak_ptr<FramedLink>& link, WireReader& request) {
  const std::string writers_address(request.get_string(kMostEndpointBytes));
  const auto grant = std::make_shared<Grant>(Grant{link});
  do {
    const RegionRef& region = grant->regions.emplace_back(services_.registry.require(request.get<uint64_t>()));
    if (region->read_only) fail(ErrorCode::Refused, "the {} is read-only", region->to_string());
    if (!region->place.is_vram() || region->gpu != grant->regions.front()->gpu ||
        grant->regions.size() > kMostWindowRegions)
      fail(ErrorCode::Refused, "a device link takes up to {} regions in one GPU's VRAM", kMostWindowRegions);
  } while (request.remaining() > 0);
  grant->uses = RegionUses::of(grant->regions);
  grants_.emplace(key, grant);
  services_.background.post([self = shared_from_this(), key, grant, writers_address] {
    std::string answer;
    const MaybeError failure = error_from([&] { answer = self->start(*grant, writers_address); });
    self->services_.loop.post([self, key, grant, failure, answer = std::move(answer)] {
      const auto found = self->grants_.find(key);
      if (found == self->grants_.end() || found->second != grant) return;
      failure ? void(self->end(found, failure)) : answer_writer(grant->link, key.second, {}, answer);
    });
  });
}

std::string WindowServer::start(Grant& grant, const std::string& writers_address) {
  Gpu* gpu = grant.regions.front()->gpu;
  WriteNic& nic = nics_.try_emplace(gpu, services_.config, library_, gpu, services_.log).first->second.choose(0);
  for (const RegionRef& region : grant.regions) {
    const BackingRef& backing = grant.backings.emplace_back(services_.vram_watch.watch(region));
    grant.registrations.push_back(nic.register_memory(region->address, region->length, true));
    // Otherwise it would be revoked in a moment, although the registration is of the new memory.
    if (!backing->is_intact(region->address, region->length))
      fail(ErrorCode::Stale, "the memory under the peer's {} has just been replaced", region->to_string());
  }
  grant.endpoint = std::make_shared<WriteQueue>(nic);
  WireWriter answer;
  nic.loop.call([&] {
    // The writer's endpoint may need this worker to connect, and not every NIC raises an event for that.
    nic.worker->begin_grant(gpu);
    grant.nic = &nic;
    answer.put_string(grant.endpoint->open(nullptr));
    grant.endpoint->connect(writers_address, 0);
  });
  for (const rdma::Registration& registration : grant.registrations) answer.put_string(registration->key);
  return answer.take();
}

WindowServer::Grants::iterator WindowServer::end(Grants::iterator grant, const MaybeError& failure_to_tell) {
  if (failure_to_tell) answer_writer(grant->second->link, grant->first.second, failure_to_tell);
  services_.background.post([ended = grant->second] {
    if (WriteNic* nic = ended->nic) {
      nic->loop.call([&] {
        ended->endpoint->close({ErrorCode::Released, "the grant has ended"});
        nic->worker->end_grant();
      });
    }
    ended->endpoint.reset();
    ended->registrations.clear();
    ended->uses.reset();
  });
  return grants_.erase(grant);
}

void WindowServer::revoke(const RegionInfo& region) {
  for (auto grant = grants_.begin(); grant != grants_.end();) {
    const auto is_revoked = [&region](const RegionRef& each) { return each->generation == region.generation; };
    if (std::ranges::none_of(grant->second->regions, is_revoked)) {
      ++grant;
      continue;
    }
    grant = end(grant, make_error(ErrorCode::Stale, "the peer has deregistered its {}, or replaced the memory under it",
                                  region.to_string()));
  }
}

void WindowServer::close() {
  services_.background.post([self = shared_from_this()] { self->nics_.clear(); });
}

}  // namespace tensorferry::detail
