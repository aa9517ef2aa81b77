#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "worker.h"

namespace tensorferry::detail::ucx {
namespace {

template <class Print>
std::string printed(Print print) {
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) throw std::bad_alloc();
  print(stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(text, std::free);
  return {text, length};
}

class Settings {
 public:
  explicit Settings(const Library& library) : library_(library) {
    library_.check(library_.ucp_config_read(nullptr, nullptr, &config_), "read its UCX_* settings");
  }
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings() { library_.ucp_config_release(config_); }

  const ucp_config_t* get() const { return config_; }

  bool allows_all_transports() const {
    const auto print = [this](FILE* stream) {
      library_.ucp_config_print(config_, stream, "", UCS_CONFIG_PRINT_CONFIG);
    };
    return printed(print).find("UCX_TLS=all\n") != std::string::npos;
  }

  void fix(const char* name, const std::string& value) {
    library_.check(library_.ucp_config_modify(config_, name, value.c_str()), name);
  }

  // UCX refuses the settings of modules that it lacks, which is as good as taking them.
  void suggest(const char* name, const std::string& value) {
    if (std::getenv(fmt::format("UCX_{}", name).c_str()) == nullptr)
      library_.ucp_config_modify(config_, name, value.c_str());
  }

 private:
  const Library& library_;
  ucp_config_t* config_ = nullptr;
};

SharedContext start_context(const Library& library, const Options& options) {
  Settings settings(library);
  // With rendezvous on, UCX leaves out the lanes that cannot invalidate a key, such as EFA's. It selects lanes for
  // one-sided operations by the scheme nevertheless.
  settings.fix("RNDV_THRESH", "inf");
  settings.fix("RNDV_SCHEME", "get_zcopy");
  settings.fix("NET_DEVICES", options.devices);
  settings.suggest("MAX_RMA_RAILS", std::to_string(options.lanes_per_read));
  if (options.access == Access::Reads) {
    // UCX counts a registration into the cost of each read, although the memory is registered, and would copy instead.
    settings.suggest("PROTOS", "^get/bcopy");
  } else {
    // What the NIC cannot do must fail. UCX would have the owner's thread do it, whose additions crash on VRAM.
    // It would also copy a message in pieces of 8 KiB, for the same reason as a read.
    settings.fix("PROTOS", "^put/am/*,put/rndv,put/offload/bcopy,get/am/*,get/rndv,amo/*/sw");
  }
  // With cma one process copies alone, which is slower than both through shared memory.
  if (settings.allows_all_transports()) settings.suggest("TLS", "^cma");
  settings.suggest("RCACHE_ENABLE", "n");      // It hooks the allocators, and the core caches registrations itself.
  settings.suggest("MM_ERROR_HANDLING", "y");  // Or UCX leaves out shared memory once it must report dead peers.
  settings.suggest("CUDA_IPC_ENABLE_GET_ZCOPY", "on");
  settings.suggest("TCP_CONN_NB", "y");         // Or connecting across a cut link blocks the loop.
  settings.suggest("TCP_TX_SEG_SIZE", "260K");  // A quarter of a segment, with its headers.
  settings.suggest("TCP_RX_SEG_SIZE", "260K");

  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  parameters.features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
  if (options.access == Access::Writes) parameters.features |= UCP_FEATURE_AMO64;
  parameters.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  library.check(library.ucp_init_version(1, 19, &parameters, settings.get(), &context),
                "start (see UCX_TLS and UCX_NET_DEVICES)");
  return {context, [&library, claim = options.claim](ucp_context_h unused) mutable {
            library.ucp_cleanup(unused);
            claim.reset();
          }};
}

struct Resource {
  unsigned memory_domain = 0;
  std::string transport;
  std::string device;
};

// UCX lists its transports only in print, as in "# resource 3 : md 2 dev 1 flags -- rc_mlx5/mlx5_0:1".
std::vector<Resource> resources_of(const Library& library, ucp_context_h context) {
  std::vector<Resource> resources;
  std::istringstream lines(printed([&](FILE* stream) { library.ucp_context_print_info(context, stream); }));
  for (std::string line; std::getline(lines, line);) {
    const size_t domain = line.find(" md ");
    const size_t name = line.rfind(' ') + 1;
    const size_t slash = line.find('/', name);
    if (line.find("resource") == std::string::npos || domain == std::string::npos || slash == std::string::npos)
      continue;
    resources.push_back({static_cast<unsigned>(std::stoul(line.substr(domain + std::strlen(" md ")))),
                         line.substr(name, slash - name), line.substr(slash + 1)});
  }
  return resources;
}

class UcxContext final : public Context {
 public:
  explicit UcxContext(const Options& options)
      : library_(load_library(options.library)), context_(start_context(library_, options)) {}

  std::unique_ptr<Worker> make_worker(std::function<void(Arrival)> on_arrival) override {
    // EFA's lane raises no events, and arming a worker passes over it without a word.
    const bool has_efa = std::ranges::count(resources_, "srd", &Resource::transport) > 0;
    return make_ucx_worker(library_, context_, has_efa, std::move(on_arrival));
  }

  Registration register_memory(void* address, size_t length, bool vram) override {
    ucp_mem_map_params_t parameters{};
    parameters.field_mask =
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    parameters.address = address;
    parameters.length = length;
    parameters.memory_type = vram ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    ucp_mem_h handle = nullptr;
    library_.check(library_.ucp_mem_map(context_.get(), &parameters, &handle), "register memory (see ulimit -l)",
                   Reason::RegistrationRefused);
    const std::shared_ptr<ucp_mem> mapping(handle, [&library = library_, context = context_](ucp_mem_h unused) {
      library.ucp_mem_unmap(context.get(), unused);
    });
    const std::string key = key_of(handle);
    return {new RegisteredMemory{handle, key, is_on_nic(key)},
            [mapping](const RegisteredMemory* unused) { delete unused; }};
  }

  std::string why_no_vram() const override {
    ucp_context_attr_t attributes{};
    attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
    library_.check(library_.ucp_context_query(context_.get(), &attributes), "list its memory types");
    return (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0 ? "" : "UCX runs without CUDA";
  }

  bool has_device(std::string_view name) const override {
    return std::ranges::count(resources_, name, &Resource::device) > 0;
  }

  std::string origin() const override { return library_.origin; }

 private:
  std::string key_of(ucp_mem_h handle) const {
    void* bytes = nullptr;
    size_t length = 0;
    library_.check(library_.ucp_rkey_pack(context_.get(), handle, &bytes, &length), "make a key for memory",
                   Reason::RegistrationRefused);
    const std::unique_ptr<void, void (*)(void*)> owner(bytes, library_.ucp_rkey_buffer_release);
    return {static_cast<const char*>(bytes), length};
  }

  // A key begins with a bit for each memory domain that has registered the memory. That is part of UCX's wire format.
  bool is_on_nic(std::string_view key) const {
    uint64_t domains = 0;
    std::memcpy(&domains, key.data(), std::min(key.size(), sizeof domains));
    return std::ranges::any_of(resources_, [domains](const Resource& each) {
      return kind_of_lane(each.transport) == Lane::Kind::Rdma && (domains >> each.memory_domain & 1) != 0;
    });
  }

  const Library& library_;
  SharedContext context_;
  const std::vector<Resource> resources_ = resources_of(library_, context_.get());
};

MaybeError open_context(const Options& options, std::shared_ptr<Context>& context) {
  return error_from([&] { context = std::make_shared<UcxContext>(options); });
}

MaybeError find_installation(const std::string& library, Installation& found) {
  return error_from([&] { found = installation_of(library); });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Plugin tensorferry_ucx_open_5{open_context, find_installation};

}  // namespace tensorferry::detail::ucx
