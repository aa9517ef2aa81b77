// The public handle, which checks its arguments and forwards to the class behind it.
#include "tensorferry/device_link.h"

#include "device_link/link_state.h"

namespace tensorferry {

DeviceLink::DeviceLink(Agent& agent, std::span<const Window> windows, const DeviceLinkOptions& options) {
  using detail::fail;
  detail::AgentCore& core = detail::AgentCore::of(agent);
  core.lifetime().require_open();
  if (windows.size() > device::layout::kMostWindows)
    fail(ErrorCode::LimitExceeded, "{} windows were given; the limit is {}", windows.size(),
         device::layout::kMostWindows);
  if (!(options.timeout.count() > 0))
    fail(ErrorCode::InvalidArgument, "a timeout of {} s is not above 0", options.timeout.count());
  std::vector<detail::DeviceLinkState::Window> resolved;
  for (const Window& window : windows) {
    const auto peer = window.owner ? window.owner->state_ : nullptr;
    if (peer && peer->agent_incarnation() != core.self().incarnation())
      fail(ErrorCode::InvalidArgument, "window {}: its owner is a peer of another agent", resolved.size());
    resolved.push_back({peer, window.address, window.length});
  }
  detail::Gpu& gpu = detail::start_gpu(options.device ? *options.device : detail::default_gpu().value_or(0));
  state_ = std::make_unique<detail::DeviceLinkState>(core.shared_from_this(), resolved, gpu, options.timeout);
}

DeviceLink::~DeviceLink() {
  // A forked child has none of the threads that its destructor would wait for.
  if (state_->is_inherited()) std::ignore = state_.release();
}

device::Link* DeviceLink::handle() const { return state_->handle(); }
bool DeviceLink::is_mapped(size_t window) const { return state_->is_mapped(window); }
void DeviceLink::wake() { state_->wake(); }
void DeviceLink::check() const { state_->check(); }
void DeviceLink::close() { state_->close(); }

}  // namespace tensorferry
