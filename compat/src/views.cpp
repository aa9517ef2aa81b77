// Memory views, for the device interface.
#include "agent_data.h"

namespace tensorferry::nixl {
namespace {

void require_view_of_vram(nixlAgentData& data, nixl_mem_t type, const nixl_opt_args_t* options) {
  if (type != VRAM_SEG)
    throw Refusal(NIXL_ERR_NOT_SUPPORTED, "a memory view is of VRAM, not of " + nixlEnumStrings::memTypeStr(type));
  data.backends.choose(type, options);
}

}  // namespace

nixlMemViewH Views::open(Agent& agent, std::span<const Window> windows) {
  auto link = std::make_unique<DeviceLink>(agent, windows, DeviceLinkOptions{.timeout = timeout_});
  nixlMemViewH view = link->handle();
  const std::lock_guard lock(mutex_);
  links_.emplace(view, std::move(link));
  return view;
}

void Views::release(nixlMemViewH view) {
  std::unique_lock lock(mutex_);
  const auto link = links_.extract(view);
  lock.unlock();
  if (!link) throw Refusal(NIXL_ERR_INVALID_PARAM, "the handle is not that of a memory view of this agent");
  link.mapped()->check();
  link.mapped()->close();
}

void Views::release_all() {
  const std::lock_guard lock(mutex_);
  links_.clear();
}

}  // namespace tensorferry::nixl

nixl_status_t nixlAgent::prepMemView(const nixl_local_dlist_t& list, nixlMemViewH& view,
                                     const nixl_opt_args_t* options) const {
  view = nullptr;
  return data_->attempt(__func__, [&] {
    tensorferry::nixl::require_view_of_vram(*data_, list.getType(), options);
    std::vector<tensorferry::Window> windows;
    for (const nixlBasicDesc& each : list) windows.push_back({std::nullopt, each.addr, each.len});
    view = data_->views.open(data_->agent, windows);
  });
}

nixl_status_t nixlAgent::prepMemView(const nixl_remote_dlist_t& list, nixlMemViewH& view,
                                     const nixl_opt_args_t* options) const {
  view = nullptr;
  return data_->attempt(__func__, [&] {
    tensorferry::nixl::require_view_of_vram(*data_, list.getType(), options);
    std::vector<tensorferry::Window> windows;
    for (const nixlRemoteDesc& each : list) {
      const bool is_gap = each.remoteAgent == nixl_null_agent;
      windows.push_back(is_gap ? tensorferry::Window()
                               : tensorferry::Window{data_->peer_named(each.remoteAgent), each.addr, each.len});
    }
    view = data_->views.open(data_->agent, windows);
  });
}

// It has no status to give, so a failure is only logged.
void nixlAgent::releaseMemView(nixlMemViewH view) const {
  try {
    data_->require_own_process();
    data_->views.release(view);
  } catch (const std::exception& failure) {
    data_->reporter.log(tensorferry::LogLevel::Warning, std::string("releaseMemView: ") + failure.what());
  }
}
