// The agent's life, its back ends, its registrations and its notifications.
#include <memory>

#include "calls.h"

namespace tensorferry::capi {

// Laid out as NIXL's nixl_capi_agent_config_t. All but the listener's two fields are without effect, as in C++.
struct AgentConfig {
  bool enable_prog_thread;
  bool enable_listen_thread;
  int listen_port;
  int thread_sync;
  unsigned num_workers;
  uint64_t pthr_delay_us;
  uint64_t lthr_delay_us;
  bool capture_telemetry;
};

namespace {

// `describe` fills in a list of memory types and the parameters. The caller gets both, or neither.
template <class Describe>
Status give_description(nixl_mem_list_t** types, nixl_b_params_t** params, Describe describe) {
  auto new_types = std::make_unique<nixl_mem_list_t>();
  auto new_params = std::make_unique<nixl_b_params_t>();
  if (describe(*new_types, *new_params) != NIXL_SUCCESS) return Status::Backend;
  *types = new_types.release();
  *params = new_params.release();
  return Status::Success;
}

nixlAgent* start_agent(const char* name, const nixlAgentConfig& config) {
  try {
    return new nixlAgent(name, config);
  } catch (const std::invalid_argument& failure) {
    throw std::runtime_error(failure.what());  // NIXL gives Backend also for a bad name.
  }
}

}  // namespace

// nixl-sys asks this to learn whether the library was found.
NIXL_CAPI bool nixl_capi_is_stub() { return false; }

NIXL_CAPI Status nixl_capi_create_agent(const char* name, nixlAgent** agent) {
  return guarded(NOT_NULL(name, agent), [&] { *agent = start_agent(name, nixlAgentConfig(true)); });
}

NIXL_CAPI Status nixl_capi_create_configured_agent(const char* name, const AgentConfig* config, nixlAgent** agent) {
  return guarded(NOT_NULL(name, config, agent), [&] {
    const auto port = static_cast<uint16_t>(config->listen_port);
    if (config->enable_listen_thread && port != config->listen_port) {
      throw std::invalid_argument("listen_port " + std::to_string(config->listen_port) + " is not from 0 to 65535");
    }
    *agent = start_agent(name, nixlAgentConfig(config->enable_prog_thread, config->enable_listen_thread, port));
  });
}

NIXL_CAPI Status nixl_capi_destroy_agent(nixlAgent* agent) {
  return guarded(NOT_NULL(agent), [&] { delete agent; });
}

NIXL_CAPI Status nixl_capi_get_available_plugins(nixlAgent* agent, std::vector<std::string>** names) {
  return guarded(NOT_NULL(agent, names), [&] {
    auto found = std::make_unique<std::vector<std::string>>();
    const nixl_status_t status = agent->getAvailPlugins(*found);
    if (status == NIXL_SUCCESS) *names = found.release();
    return status;
  });
}

NIXL_CAPI Status nixl_capi_get_plugin_params(nixlAgent* agent, const char* name, nixl_mem_list_t** types,
                                             nixl_b_params_t** params) {
  return guarded(NOT_NULL(agent, name, types, params), [&] {
    return give_description(types, params, [&](auto&... results) { return agent->getPluginParams(name, results...); });
  });
}

NIXL_CAPI Status nixl_capi_create_backend(nixlAgent* agent, const char* name, const nixl_b_params_t* params,
                                          nixlBackendH** backend) {
  return guarded(NOT_NULL(agent, name, params, backend),
                 [&] { return success_or_backend(agent->createBackend(name, *params, *backend)); });
}

NIXL_CAPI Status nixl_capi_get_backend_params(nixlAgent* agent, const nixlBackendH* backend, nixl_mem_list_t** types,
                                              nixl_b_params_t** params) {
  return guarded(NOT_NULL(agent, backend, types, params), [&] {
    return give_description(types, params,
                            [&](auto&... results) { return agent->getBackendParams(backend, results...); });
  });
}

// As in NIXL, the back end itself lives as long as its agent. The handle owns nothing.
NIXL_CAPI Status nixl_capi_destroy_backend(const nixlBackendH* backend) {
  return guarded(NOT_NULL(backend), [] {});
}

NIXL_CAPI Status nixl_capi_register_mem(nixlAgent* agent, const nixl_reg_dlist_t* list,
                                        const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, list), [&] { return agent->registerMem(*list, options); });
}

NIXL_CAPI Status nixl_capi_deregister_mem(nixlAgent* agent, const nixl_reg_dlist_t* list,
                                          const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, list), [&] { return agent->deregisterMem(*list, options); });
}

NIXL_CAPI Status nixl_capi_query_mem(nixlAgent* agent, const nixl_reg_dlist_t* list,
                                     std::vector<nixl_query_resp_t>* answers, const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, list, answers), [&] { return agent->queryMem(*list, *answers, options); });
}

NIXL_CAPI Status nixl_capi_gen_notif(nixlAgent* agent, const char* peer, const void* data, size_t size,
                                     const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, peer), [&] { return agent->genNotif(peer, bytes_at(data, size), options); });
}

NIXL_CAPI Status nixl_capi_get_notifs(nixlAgent* agent, nixl_notifs_t* notifications, const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, notifications), [&] { return agent->getNotifs(*notifications, options); });
}

NIXL_CAPI Status nixl_capi_prep_mem_view_local(nixlAgent* agent, const nixl_xfer_dlist_t* list, nixlMemViewH* view,
                                               const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, list, view), [&] { return agent->prepMemView(*list, *view, options); });
}

NIXL_CAPI Status nixl_capi_prep_mem_view_remote(nixlAgent* agent, const nixl_remote_dlist_t* list, nixlMemViewH* view,
                                                const nixl_opt_args_t* options) {
  return guarded(NOT_NULL(agent, list, view), [&] { return agent->prepMemView(*list, *view, options); });
}

NIXL_CAPI Status nixl_capi_release_mem_view(nixlAgent* agent, nixlMemViewH view) {
  return guarded(NOT_NULL(agent, view), [&] { agent->releaseMemView(view); });
}

}  // namespace tensorferry::capi
