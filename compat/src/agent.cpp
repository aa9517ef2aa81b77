// The agent's life, its back ends, its registrations and its notifications.
#include <tuple>

#include "agent_data.h"
#include "tensorferry/error.h"

namespace tf = tensorferry;
using tf::nixl::in_quotes;
using tf::nixl::Refusal;
using tf::nixl::variable;

namespace {

tf::Config settings_for(const nixlAgentConfig& wishes) {
  tf::Config config = tf::Config::from_environment();
  config.listener_port = wishes.useListenThread ? std::optional(wishes.listenPort) : std::nullopt;
  if (const std::string endpoints = variable("NIXL_ETCD_ENDPOINTS"); !endpoints.empty()) {
    config.set("etcd", endpoints);
    config.set("etcd_prefix", variable("NIXL_ETCD_NAMESPACE", "/nixl/agents/"));
  }
  return config;
}

}  // namespace

nixlAgentData::nixlAgentData(const std::string& name, const tf::Config& config, tf::Seconds timeout)
    : reporter(name, config.log), has_etcd(!config.etcd.empty()), fetch_timeout(timeout), agent(name, config) {}

std::optional<tf::Peer> nixlAgentData::peer_named(const std::string& name) const {
  if (name == agent.name()) return std::nullopt;
  if (auto peer = agent.find_peer(name)) return peer;
  throw Refusal(NIXL_ERR_NOT_FOUND, "the metadata of " + in_quotes(name) + " is not loaded");
}

nixl_status_t nixlAgentData::report(std::string_view call, const std::exception& failure,
                                    const std::optional<tf::Peer>& peer) {
  const nixl_status_t status = reporter.report(call, failure);
  if (status == NIXL_ERR_REMOTE_DISCONNECT && peer) reporter.attempt(call, [&] { agent.remove_peer(*peer); });
  return status;
}

nixlAgent::nixlAgent(const std::string& name, const nixlAgentConfig& config) {
  try {
    data_ = std::make_unique<nixlAgentData>(name, settings_for(config), config.etcdWatchTimeout);
  } catch (const tf::Error& error) {
    if (error.code() == tf::ErrorCode::InvalidArgument) throw std::invalid_argument(error.what());
    throw;
  }
}

nixlAgent::~nixlAgent() {
  // A forked child has none of the threads that would be joined, and the locks may be held.
  if (data_->errands.is_inherited()) std::ignore = data_.release();
}

nixl_status_t nixlAgent::getAvailPlugins(std::vector<nixl_backend_t>& names) {
  names.clear();
  for (const nixlBackendH& plugin : tf::nixl::plugins()) names.push_back(plugin.name);
  return NIXL_SUCCESS;
}

nixl_status_t nixlAgent::getPluginParams(const nixl_backend_t& name, nixl_mem_list_t& types,
                                         nixl_b_params_t& params) const {
  return data_->reporter.attempt(__func__, [&] {
    const nixlBackendH& plugin = tf::nixl::plugin(name);
    types = plugin.types;
    params = plugin.params;
  });
}

nixl_status_t nixlAgent::createBackend(const nixl_backend_t& name, const nixl_b_params_t& params,
                                       nixlBackendH*& backend) {
  return data_->reporter.attempt(__func__, [&] {
    for (const std::string key : {"device_list", "ucx_devices", "engine_config"}) {
      if (!params.contains(key) || params.at(key).empty()) continue;
      data_->reporter.log(tf::LogLevel::Warning,
                          key + " is without effect; set UCX_NET_DEVICES or other UCX_* variables");
    }
    backend = &data_->backends.create(data_->agent, name, params);
  });
}

nixl_status_t nixlAgent::getBackendParams(const nixlBackendH* backend, nixl_mem_list_t& types,
                                          nixl_b_params_t& params) const {
  return data_->reporter.attempt(__func__, [&] {
    types = data_->backends.require(backend).types;
    params = backend->params;
  });
}

nixl_status_t nixlAgent::registerMem(const nixl_reg_dlist_t& list, const nixl_opt_args_t* options) {
  return data_->reporter.attempt(
      __func__, [&] { data_->registrations.add(list, data_->backends.choose(list.getType(), std::nullopt, options)); });
}

nixl_status_t nixlAgent::deregisterMem(const nixl_reg_dlist_t& list, const nixl_opt_args_t* /*options*/) {
  return data_->reporter.attempt(__func__, [&] { data_->registrations.remove(list); });
}

nixl_status_t nixlAgent::queryMem(const nixl_reg_dlist_t& list, std::vector<nixl_query_resp_t>& answers,
                                  const nixl_opt_args_t* options) const {
  return data_->reporter.attempt(__func__, [&] {
    if (options == nullptr || options->backends.size() != 1) {
      throw Refusal(NIXL_ERR_INVALID_PARAM, "the options must name exactly one back end");
    }
    answers = tf::nixl::query_stored(data_->backends.require(options->backends.front()), list);
  });
}

nixl_status_t nixlAgent::genNotif(const std::string& peer, const nixl_blob_t& message,
                                  const nixl_opt_args_t* /*options*/) const {
  std::optional<tf::Peer> receiver;
  try {
    receiver = data_->peer_named(peer);
    if (!receiver) receiver = data_->agent.add_peer(data_->agent.metadata(std::span<const tf::Region>()));
    receiver->notify(message);
    return NIXL_SUCCESS;
  } catch (const std::exception& failure) {
    return data_->report(__func__, failure, receiver);
  }
}

nixl_status_t nixlAgent::getNotifs(nixl_notifs_t& notifications, const nixl_opt_args_t* /*options*/) {
  return data_->reporter.attempt(__func__, [&] {
    for (tf::Notification& each : data_->agent.notifications()) {
      notifications[each.sender].push_back(std::move(each.message));
    }
  });
}

nixl_status_t nixlAgent::prepMemView(const nixl_local_dlist_t& /*list*/, nixlMemViewH& view,
                                     const nixl_opt_args_t* /*options*/) const {
  view = nullptr;
  return data_->reporter.report(__func__, Refusal(NIXL_ERR_NOT_SUPPORTED, "there is no device API"));
}

nixl_status_t nixlAgent::prepMemView(const nixl_remote_dlist_t& list, nixlMemViewH& view,
                                     const nixl_opt_args_t* options) const {
  return prepMemView(list.trim(), view, options);
}

void nixlAgent::releaseMemView(nixlMemViewH /*view*/) const {}
