#include "backends.h"

#include "status.h"
#include "storage.h"

namespace tensorferry::nixl {

const std::vector<nixlBackendH>& plugins() {
  static const std::vector<nixlBackendH> all{
      {"UCX", {DRAM_SEG, VRAM_SEG}, {{"ucx_error_handling_mode", "peer"}, {"num_workers", "1"}, {"ucx_devices", ""}}},
      {"POSIX", {DRAM_SEG, FILE_SEG}, {}},
      {"GDS", {DRAM_SEG, VRAM_SEG, FILE_SEG}, {}},
      {"GDS_MT", {DRAM_SEG, VRAM_SEG, FILE_SEG}, {}},
      {"OBJ", {DRAM_SEG, VRAM_SEG, OBJ_SEG}, {}},
  };
  return all;
}

const nixlBackendH& plugin(const nixl_backend_t& name) {
  std::string names;
  for (const nixlBackendH& each : plugins()) {
    if (each.name == name) return each;
    names += (names.empty() ? "" : ", ") + each.name;
  }
  throw Refusal(NIXL_ERR_NOT_FOUND, "there is no back end " + in_quotes(name) + "; the supported ones are " + names);
}

nixlBackendH& Backends::create(Agent& agent, const nixl_backend_t& name, const nixl_b_params_t& params) {
  nixlBackendH backend = plugin(name);
  backend.params = params;
  if (backend.serves(OBJ_SEG)) backend.bucket = open_bucket(agent, params);
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(created_, name, &nixlBackendH::name) != 0) {
    throw Refusal(NIXL_ERR_INVALID_PARAM, "the back end " + in_quotes(name) + " exists already");
  }
  return created_.emplace_back(std::move(backend));
}

const nixlBackendH& Backends::require(const nixlBackendH* handle) {
  const std::lock_guard lock(mutex_);
  for (const nixlBackendH& backend : created_) {
    if (&backend == handle) return backend;
  }
  throw Refusal(NIXL_ERR_INVALID_PARAM, "the back end handle is not this agent's");
}

nixlBackendH& Backends::choose(nixl_mem_t type, std::optional<nixl_mem_t> other, const nixl_opt_args_t* options) {
  const bool is_limited = options != nullptr && !options->backends.empty();
  const std::lock_guard lock(mutex_);
  for (nixlBackendH& backend : created_) {
    if (is_limited && std::ranges::count(options->backends, &backend) == 0) continue;
    if (!backend.serves(type)) continue;
    if (!other) return backend;
    const int sides_in_storage = (is_storage(type) ? 1 : 0) + (is_storage(*other) ? 1 : 0);
    if (backend.serves(*other) && sides_in_storage == (backend.has_storage() ? 1 : 0)) return backend;
  }
  using nixlEnumStrings::memTypeStr;
  throw Refusal(NIXL_ERR_NOT_FOUND, std::string("no back end that was ") + (is_limited ? "named" : "created") +
                                        " serves " + memTypeStr(type) + (other ? " with " + memTypeStr(*other) : ""));
}

}  // namespace tensorferry::nixl
