// nixlAgent's life, back ends, registrations and notifications.
#include "agent.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "lists.h"

namespace tensorferry::python::nixl_bindings {
namespace {

// Closes the agent when its Python object is collected or the process ends, so it cannot be that object.
struct AgentCloser {
  std::shared_ptr<nixlAgent> agent;
};

// Programs put classes of their own in the place of nixlAgentConfig, so any object with its attributes will do.
nixlAgentConfig config_from(nb::handle given) {
  nixlAgentConfig config;
  const nb::object port = given.attr("listenPort");
  if (is_truthy(given.attr("useListenThread")) && !port.is_none()) {
    Config parsed;
    parsed.set("listener_port", nb::str(nb::handle(port)).c_str());
    config.useListenThread = parsed.listener_port.has_value();
    config.listenPort = parsed.listener_port.value_or(0);
  }
  config.etcdWatchTimeout = nb::cast<std::chrono::microseconds>(given.attr("etcdWatchTimeout"));
  return config;
}

std::shared_ptr<nixlAgent> start_agent(const std::string& name, nb::handle given) {
  if (name.empty()) throw nb::value_error("Agent needs a name");
  try {
    const nixlAgentConfig config = config_from(given);
    const WithoutGil released;
    return std::make_shared<nixlAgent>(name, config);
  } catch (const std::invalid_argument& error) {
    raise_status(NIXL_ERR_INVALID_PARAM, error.what());
  } catch (const Error& error) {
    raise_status(nixl::status_of(error), error.what(), error.code());
  }
}

void construct(nb::pointer_and_handle<BoundAgent> self, nb::handle name, nb::handle config) {
  const bool has_telemetry = is_truthy(package().hooks.attr("has_telemetry")(config));
  std::shared_ptr<nixlAgent> agent = start_agent(string_from(name), config);
  package().hooks.attr("close_at_end")(self.h, AgentCloser{agent});
  new (self.p) BoundAgent{std::move(agent), has_telemetry};
}

template <class Call>
nb::tuple params_and_types(Call call) {
  nixl_mem_list_t types;
  nixl_b_params_t params;
  checked([&] { return call(types, params); });
  nb::list names;
  for (const nixl_mem_t type : types) names.append(nixlEnumStrings::memTypeStr(type));
  return nb::make_tuple(params, names);
}

uintptr_t create_backend(BoundAgent& self, const std::string& name, nb::handle given) {
  nixl_b_params_t params;
  for (const nb::handle item : given.attr("items")()) {
    if (!nb::isinstance<nb::str>(item[0]) || !nb::isinstance<nb::str>(item[1])) {
      throw nb::type_error(
          (std::string("back end parameters must be strings, unlike ") + nb::repr(item).c_str()).c_str());
    }
    params[string_from(item[0])] = string_from(item[1]);
  }
  nixlBackendH* backend = nullptr;
  // It reads and sets environment variables, and the GIL keeps os.environ still.
  const auto create = [&] { return self.agent->createBackend(name, params, backend); };
  // OBJ waits for botocore. The others may set a variable, and the GIL keeps os.environ still.
  name == "OBJ" ? checked_until_interrupted(create) : checked_with_gil(create);
  package().hooks.attr("update_environ")();
  return number_of(backend);
}

nb::object register_list(BoundAgent& self, const RegList& descs, nb::handle backends) {
  const auto list = descs.snapshot();
  const nixl_opt_args_t options = options_with(backends);
  return status_object(checked([&] { return self.agent->registerMem(*list, &options); }));
}

nb::object deregister_list(BoundAgent& self, const RegList& descs, nb::handle /*backends*/) {
  const auto list = descs.snapshot();
  return status_object(checked_until_interrupted([&] { return self.agent->deregisterMem(*list); }));
}

std::vector<nixl_query_resp_t> query_list(BoundAgent& self, const RegList& descs, uintptr_t backend) {
  const auto list = descs.snapshot();
  nixl_opt_args_t options;
  options.backends = {handle_from<nixlBackendH>(backend)};
  std::vector<nixl_query_resp_t> answers;
  checked_until_interrupted([&] { return self.agent->queryMem(*list, answers, &options); });
  return answers;
}

nb::object send_notification(BoundAgent& self, nb::handle peer, nb::handle message, nb::handle /*backends*/) {
  const std::string name = string_from(peer);
  const std::string bytes = string_from(message);
  return status_object(checked([&] { return self.agent->genNotif(name, bytes); }));
}

// Gives a copy of `earlier` with the new messages appended.
nb::dict take_notifications(BoundAgent& self, nb::handle earlier, nb::handle /*backends*/) {
  nb::dict merged;
  if (is_truthy(earlier)) {
    for (const nb::handle item : earlier.attr("items")()) merged[item[0]] = nb::list(nb::handle(item[1]));
  }
  nixl_notifs_t arrived;
  checked([&] { return self.agent->getNotifs(arrived); });
  for (const auto& [sender, messages] : arrived) {
    const nb::object name = to_text(sender);
    if (!merged.contains(name)) merged[name] = nb::list();
    auto list = nb::borrow<nb::list>(merged[name]);
    for (const std::string& message : messages) list.append(to_bytes(message));
  }
  return merged;
}

template <class List>
uintptr_t prepare_view(BoundAgent& self, const List& descs, nb::handle backends) {
  const auto list = descs.snapshot();
  const nixl_opt_args_t options = options_with(backends);
  nixlMemViewH view = nullptr;
  checked_until_interrupted([&] { return self.agent->prepMemView(*list, view, &options); });
  return reinterpret_cast<uintptr_t>(view);
}

void release_view(BoundAgent& self, uintptr_t view) {
  self.agent->releaseMemView(reinterpret_cast<nixlMemViewH>(view));
}

}  // namespace

nixl_opt_args_t options_with(nb::handle backends) {
  nixl_opt_args_t options;
  if (!is_truthy(backends)) return options;
  for (const nb::handle each : backends) {
    uintptr_t number = 0;
    if (!nb::try_cast(each, number)) throw nb::type_error("back ends are given by the handles from createBackend()");
    options.backends.push_back(handle_from<nixlBackendH>(number));
  }
  return options;
}

void bind_agent(nb::module_& module) {
  nb::class_<AgentCloser>(module, "AgentCloser")
      .def("close",
           [](AgentCloser& self, double timeout) {
             until_interrupted([&] { nixl::close_agent(*self.agent, Seconds(timeout)); });
           })
      .def_static("finish_withdrawals", nixl::finish_withdrawals, ReleaseGil());

  nb::class_<BoundAgent> agent(module, "nixlAgent", nb::dynamic_attr(), nb::is_weak_referenceable());
  agent.def("__init__", construct, nb::arg("name"), nb::arg("config"))
      .def("getAvailPlugins",
           [](BoundAgent& self) {
             std::vector<nixl_backend_t> names;
             checked([&] { return self.agent->getAvailPlugins(names); });
             return names;
           })
      .def(
          "getPluginParams",
          [](BoundAgent& self, const std::string& name) {
            return params_and_types(
                [&](auto& types, auto& params) { return self.agent->getPluginParams(name, types, params); });
          },
          nb::arg("backend"))
      .def(
          "getBackendParams",
          [](BoundAgent& self, uintptr_t backend) {
            return params_and_types([&](auto& types, auto& params) {
              return self.agent->getBackendParams(handle_from<nixlBackendH>(backend), types, params);
            });
          },
          nb::arg("backend"))
      .def("createBackend", create_backend, nb::arg("backend"), nb::arg("params"))
      .def("registerMem", register_list, nb::arg("descs"), any("backends") = nb::tuple())
      .def("deregisterMem", deregister_list, nb::arg("descs"), any("backends") = nb::tuple())
      .def("queryMem", query_list, nb::arg("descs"), nb::arg("backend"))
      .def("genNotif", send_notification, nb::arg("remote_agent"), nb::arg("msg"), any("backends") = nb::tuple())
      .def("getNotifs", take_notifications, any("notif_map"), any("backends") = nb::tuple())
      .def("prepMemView", prepare_view<XferList>, nb::arg("dlist"), any("backends") = nb::tuple())
      .def("prepMemView", prepare_view<RemoteList>, nb::arg("dlist"), any("backends") = nb::tuple())
      .def("releaseMemView", release_view, nb::arg("mvh"), ReleaseGil());
  bind_metadata(agent);
  bind_transfers(agent);
}

}  // namespace tensorferry::python::nixl_bindings
