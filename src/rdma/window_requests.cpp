#include "rdma/window_requests.h"

namespace tensorferry::detail {

Loop::Subscription WindowRequests::open(const std::string& own_address, std::span<const RegionRef> regions,
                                        Answered answered) {
  const auto link = link_.lock();
  if (!link) fail(ErrorCode::PeerLost, "the connection has ended");
  const uint64_t id = ++last_id_;
  WireWriter request;
  request.put(WindowMessage::Open).put(id).put_string(own_address);
  for (const RegionRef& region : regions) request.put(region->generation);
  Loop::Subscription grant([self = shared_from_this(), id, close = WireWriter().put(WindowMessage::Close).put(id)] {
    const auto open_link = self->link_.lock();
    if (self->open_.erase(id) > 0 && open_link) open_link->send_message(close.bytes());
  });
  open_.emplace(id, std::move(answered));
  link->send_message(request.bytes());
  return grant;
}

void WindowRequests::on_message(std::string_view bytes) {
  WireReader reader(bytes);
  if (reader.get<WindowMessage>() != WindowMessage::Answer) fail(ErrorCode::Refused, "an unexpected message arrived");
  const auto request = open_.find(reader.get<uint64_t>());
  if (request == open_.end()) return;
  if (const MaybeError failure = reader.get_status()) return open_.extract(request).mapped()(failure, {});
  Grant grant{std::string(reader.get_string(kMostEndpointBytes)), {}};
  while (reader.remaining() > 0) grant.keys.emplace_back(reader.get_string(kMostEndpointBytes));
  request->second({}, std::move(grant));
}

void WindowRequests::on_close(const Error& reason, std::unique_ptr<ByteStream> /*stream*/) {
  link_.reset();
  for (const auto& [id, answered] : std::exchange(open_, {})) answered(reason, {});
}

}  // namespace tensorferry::detail
