// A card, its registrations and its completion queues.
#include <sys/uio.h>
#include <unistd.h>

#include <fstream>

#include "objects.h"

namespace fake_efa {
namespace {

int register_memory(fid* handle, const fi_mr_attr* attributes, uint64_t /*flags*/, fid_mr** made) {
  auto& domain = object_of<Domain>(handle);
  const iovec& range = *attributes->mr_iov;
  ucp_mem_map_params_t parameters{};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE | UCP_MEM_MAP_PARAM_FIELD_PROT;
  parameters.address = range.iov_base;
  parameters.length = range.iov_len;
  // As in libfabric, the kind of memory is ignored without FI_HMEM.
  parameters.memory_type =
      domain.has_vram && attributes->iface == FI_HMEM_CUDA ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  parameters.prot = UCP_MEM_MAP_PROT_LOCAL_WRITE |
                    ((attributes->access & FI_REMOTE_READ) != 0 ? UCP_MEM_MAP_PROT_REMOTE_READ : 0) |
                    ((attributes->access & FI_REMOTE_WRITE) != 0 ? UCP_MEM_MAP_PROT_REMOTE_WRITE : 0);
  ucp_mem_h memory = nullptr;
  // The faults are meant for regions, and not for the buffers of messages.
  if ((attributes->access & FI_RECV) == 0 && ucp_mem_map(domain.context, &parameters, &memory) != UCS_OK)
    return -FI_ENOMEM;
  auto* region = new Region{{{FI_CLASS_MR, nullptr, deleting_ops<Region>()}, nullptr, fake_ucx::unique_id()},
                            &domain,
                            memory,
                            static_cast<const char*>(range.iov_base),
                            range.iov_len,
                            attributes->access};
  region->mem_desc = *made = region;
  ++domain.users;
  if (memory == nullptr) return 0;
  void* packed = nullptr;
  size_t length = 0;
  ucp_rkey_pack(domain.context, memory, &packed, &length);
  std::ofstream(domain.file_of(region->key)).write(static_cast<const char*>(packed), static_cast<ssize_t>(length));
  ucp_rkey_buffer_release(packed);
  return 0;
}

ssize_t read_completions(fid_cq* handle, void* entries, size_t most) {
  auto& queue = object_of<CompletionQueue>(handle);
  queue.domain->expect(!queue.has_lost_an_endpoint, "a queue was read that may hold entries of a closed endpoint");
  for (Endpoint* endpoint : queue.endpoints) progress(*endpoint);
  queue.domain->expect(queue.entries.size() <= queue.size, "a completion queue has overflowed");
  size_t count = 0;
  for (; count < most && !queue.entries.empty() && queue.entries.front().err == 0; queue.entries.pop_front()) {
    const fi_cq_err_entry& next = queue.entries.front();
    static_cast<fi_cq_msg_entry*>(entries)[count++] = {next.op_context, next.flags, next.len};
  }
  if (count > 0) return static_cast<ssize_t>(count);
  return queue.entries.empty() ? -FI_EAGAIN : -FI_EAVAIL;
}

ssize_t read_error(fid_cq* handle, fi_cq_err_entry* entry, uint64_t /*flags*/) {
  auto& entries = object_of<CompletionQueue>(handle).entries;
  if (entries.empty() || entries.front().err == 0) return -FI_EAGAIN;
  *entry = entries.front();
  entries.pop_front();
  return 1;
}

int open_completions(fid_domain* domain, fi_cq_attr* attributes, fid_cq** made, void* /*context*/) {
  static fi_ops_cq calls = [] {
    fi_ops_cq table{};
    table.read = read_completions;
    table.readerr = read_error;
    table.strerror = [](fid_cq*, int status, const void*, char*, size_t) {
      return ucs_status_string(static_cast<ucs_status_t>(status));
    };
    return table;
  }();
  if (attributes->wait_obj != FI_WAIT_NONE || attributes->format != FI_CQ_FORMAT_MSG) return -FI_ENOSYS;
  *made = new CompletionQueue{{{FI_CLASS_CQ, nullptr, deleting_ops<CompletionQueue>()}, &calls},
                              {},
                              {},
                              attributes->size,
                              &object_of<Domain>(domain)};
  return 0;
}

int close_domain(fid* handle) {
  const std::unique_ptr<Domain> domain(&object_of<Domain>(handle));
  domain->expect(domain->users == 0, "a domain was closed before its endpoints and registrations");
  return 0;
}

}  // namespace

ucp_context_h open_port(const std::string& name) {
  ucp_config_t* config = nullptr;
  ucp_config_read(nullptr, nullptr, &config);
  ucp_config_modify(config, "NET_DEVICES", name.c_str());
  ucp_params_t parameters{};
  parameters.features = UCP_FEATURE_AM | UCP_FEATURE_RMA;
  ucp_context_h context = nullptr;
  ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &context);
  ucp_config_release(config);
  return context;
}

Region::~Region() {
  domain->expect(operations == 0, "a registration was closed while an operation used it");
  --domain->users;
  if (memory == nullptr) return;
  unlink(domain->file_of(key).c_str());
  ucp_mem_unmap(domain->context, memory);
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** made, void* /*context*/) {
  struct Calls {
    Calls() {
      object.close = close_domain;
      domain.av_open = open_addresses;
      domain.cq_open = open_completions;
      domain.endpoint = open_endpoint;
      memory.regattr = register_memory;
    }

    fi_ops object{};
    fi_ops_domain domain{};
    fi_ops_mr memory{};
  };
  static Calls calls;
  ucp_context_h context = open_port(info->domain_attr->name);
  if (context == nullptr) return -FI_ENODEV;
  *made = new Domain{
      {{FI_CLASS_DOMAIN, nullptr, &calls.object}, &calls.domain, &calls.memory}, context, (info->caps & FI_HMEM) != 0};
  return 0;
}

}  // namespace fake_efa
