// The agent's life, its back ends, its registrations and its notifications.
#include <tuple>

#include "agent_data.h"
#include "settings.h"

namespace tf = tensorferry;
using tf::nixl::in_quotes;
using tf::nixl::Refusal;

namespace {

// Every agent of a process sees TENSORFERRY_LISTENER_PORT, so one that did not ask for a listener may go without.
std::unique_ptr<nixlAgentData> start_agent(const std::string& name, const nixlAgentConfig& wishes) {
  tf::Config config = tf::nixl::settings_for(wishes);
  try {
    return std::make_unique<nixlAgentData>(name, config, wishes.etcdWatchTimeout);
  } catch (const tf::Error& error) {
    if (wishes.useListenThread || !config.listener_port || error.code() != tf::ErrorCode::System) throw;
    config.listener_port.reset();
    auto data = std::make_unique<nixlAgentData>(name, config, wishes.etcdWatchTimeout);
    data->reporter.log(tf::LogLevel::Warning, std::string("there is no metadata listener: ") + error.what());
    return data;
  }
}

}  // namespace

nixlAgentData::nixlAgentData(const std::string& name, const tf::Config& config, tf::Seconds timeout)
    : reporter(name, config.log),
      has_etcd(!config.etcd.empty()),
      fetch_timeout(timeout),
      shared_agent(std::make_shared<tf::Agent>(name, config)),
      views(config.timeout) {}

nixlAgentData::~nixlAgentData() {
  metadata_queue->close();
  metadata_queue->join();
}

void nixlAgentData::require_own_process() const {
  if (!is_inherited()) return;
  throw Refusal(NIXL_ERR_INVALID_PARAM, "an agent cannot be used in a forked child; create a new one there");
}

void tf::nixl::close_agent(nixlAgent& agent, Seconds timeout) {
  nixlAgentData& data = nixlAgentData::of(agent);
  if (!data.is_inherited()) {
    data.metadata_queue->close();
    data.metadata_queue->detach();
    data.views.release_all();
  }
  data.agent.close(timeout);
}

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
    data_ = start_agent(name, config);
  } catch (const tf::Error& error) {
    if (error.code() == tf::ErrorCode::InvalidArgument) throw std::invalid_argument(error.what());
    throw;
  }
}

nixlAgent::~nixlAgent() {
  // A forked child has none of the threads that would be joined, and the locks may be held.
  if (data_->is_inherited()) std::ignore = data_.release();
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
  return data_->attempt(__func__,
                        [&] { backend = &data_->backends.create(data_->agent, data_->reporter, name, params); });
}

nixl_status_t nixlAgent::getBackendParams(const nixlBackendH* backend, nixl_mem_list_t& types,
                                          nixl_b_params_t& params) const {
  return data_->attempt(__func__, [&] {
    types = data_->backends.require(backend).types;
    params = backend->params;
  });
}

nixl_status_t nixlAgent::registerMem(const nixl_reg_dlist_t& list, const nixl_opt_args_t* options) {
  return data_->attempt(__func__,
                        [&] { data_->registrations.add(list, data_->backends.choose(list.getType(), options)); });
}

nixl_status_t nixlAgent::deregisterMem(const nixl_reg_dlist_t& list, const nixl_opt_args_t* /*options*/) {
  return data_->attempt(__func__, [&] { data_->registrations.remove(list); });
}

nixl_status_t nixlAgent::queryMem(const nixl_reg_dlist_t& list, std::vector<nixl_query_resp_t>& answers,
                                  const nixl_opt_args_t* options) const {
  return data_->attempt(__func__, [&] {
    if (options == nullptr || options->backends.size() != 1) {
      throw Refusal(NIXL_ERR_INVALID_PARAM, "the options must name exactly one back end");
    }
    const nixlBackendH& backend = data_->backends.require(options->backends.front());
    answers = tf::nixl::in_storage_backend([&] { return tf::nixl::query_stored(backend, list); });
  });
}

nixl_status_t nixlAgent::genNotif(const std::string& peer, const nixl_blob_t& message,
                                  const nixl_opt_args_t* /*options*/) const {
  std::optional<tf::Peer> receiver;
  try {
    data_->require_own_process();
    receiver = data_->peer_named(peer);
    if (!receiver) receiver = data_->agent.add_peer(data_->agent.metadata(std::span<const tf::Region>()));
    receiver->notify(message);
    return NIXL_SUCCESS;
  } catch (const std::exception& failure) {
    return data_->report(__func__, failure, receiver);
  }
}

nixl_status_t nixlAgent::getNotifs(nixl_notifs_t& notifications, const nixl_opt_args_t* /*options*/) {
  return data_->attempt(__func__, [&] {
    for (tf::Notification& each : data_->agent.notifications()) {
      notifications[each.sender].push_back(std::move(each.message));
    }
  });
}
