// An endpoint, which is a worker of the fake UCX. Its address table holds one peer.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <list>
#include <map>
#include <random>

#include "objects.h"

namespace fake_efa {
namespace {

constexpr int kEmulatedRead = -(0xefa << 16) + 1;
constexpr int kEmulatedWrite = kEmulatedRead + 1;

struct Addresses : fid_av {
  Endpoint* endpoint = nullptr;
};

}  // namespace

struct Operation {
  Endpoint* endpoint;
  void* context;
  Region* region;
  void* buffer;
  size_t length;
  void* request = nullptr;
};

struct Endpoint : fid_ep {
  ~Endpoint() {
    for (auto& [context, operation] : operations) {
      --operation.region->operations;
      if (operation.request != nullptr) ucp_request_free(operation.request);
    }
    for (const auto& [number, key] : keys) ucp_rkey_destroy(key);
    if (worker != nullptr) ucp_worker_destroy(worker);
    if (queue != nullptr) queue->has_lost_an_endpoint = queue->endpoints.erase(this) > 0;
    --domain->users;
  }

  // Null if the caller should try again. The provider owns the context until the completion.
  Operation* begin(void* context, const void* buffer, size_t length, void* descriptor, uint64_t access) {
    if (random() % 16 == 0) return nullptr;
    auto* region = static_cast<Region*>(descriptor);
    const auto* bytes = static_cast<const char*>(buffer);
    const bool is_registered = region != nullptr && region->domain == domain && (region->access & access) != 0 &&
                               bytes >= region->begin && bytes + length <= region->begin + region->length;
    if (!domain->expect(is_registered, "a buffer lacks a registration for its use") ||
        !domain->expect(context != nullptr && !operations.contains(context),
                        "an operation lacks a context of its own") ||
        !domain->expect(length <= ((access & (FI_READ | FI_WRITE)) != 0 ? kLongestOneSided : kLongestMessage),
                        "an operation is too long"))
      return nullptr;
    std::memset(context, 0xa5, sizeof(fi_context2));
    ++region->operations;
    return &(operations[context] = {this, context, region, const_cast<void*>(buffer), length});
  }

  void end(Operation& operation, ucs_status_t status) {
    fi_cq_err_entry& entry = queue->entries.emplace_back();
    entry.op_context = operation.context;
    entry.len = operation.length;
    entry.err = status == UCS_OK ? 0 : FI_EIO;
    entry.prov_errno = status;
    --operation.region->operations;
    if (operation.request != nullptr) ucp_request_free(operation.request);
    operations.erase(entry.op_context);
  }

  template <class Start>
  ssize_t transmit(Operation* operation, Start start) {
    if (operation == nullptr) return -FI_EAGAIN;
    if (!domain->expect(peer != nullptr, "the peer is not in the address table")) return -FI_EINVAL;
    ucp_request_param_t parameters{};
    parameters.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMH;
    parameters.cb.send = [](void*, ucs_status_t status, void* ended) {
      static_cast<Operation*>(ended)->endpoint->end(*static_cast<Operation*>(ended), status);
    };
    parameters.user_data = operation;
    parameters.flags = UCP_AM_SEND_FLAG_EAGER;
    parameters.memh = operation->region->memory;
    ucs_status_ptr_t request = start(parameters);
    UCS_PTR_IS_PTR(request) ? void(operation->request = request) : end(*operation, UCS_PTR_STATUS(request));
    return 0;
  }

  // Null if its registration had ended.
  ucp_rkey_h key_numbered(uint64_t number) {
    if (keys.contains(number)) return keys[number];
    std::ifstream file(domain->file_of(number));
    const std::string packed(std::istreambuf_iterator<char>(file), {});
    ucp_rkey_h key = nullptr;
    return !packed.empty() && ucp_ep_rkey_unpack(peer, packed.data(), &key) == UCS_OK ? keys[number] = key : nullptr;
  }

  Domain* domain = nullptr;
  CompletionQueue* queue = nullptr;
  bool has_event_queue = false;
  ucp_worker_h worker = nullptr;
  ucp_ep_h peer = nullptr;
  std::string address = {};
  std::minstd_rand random = std::minstd_rand(domain->context->fabric->seed + 1);
  std::map<void*, Operation> operations = {};  // By context.
  std::deque<Operation*> receives = {};
  std::deque<std::string> arrived = {};  // A card repeats them until there is a buffer.
  std::map<uint64_t, ucp_rkey_h> keys = {};
};

namespace {

int bind_to_endpoint(fid* handle, fid* other, uint64_t /*flags*/) {
  auto& endpoint = object_of<Endpoint>(handle);
  if (other->fclass == FI_CLASS_AV) object_of<Addresses>(other).endpoint = &endpoint;
  if (other->fclass == FI_CLASS_CQ) endpoint.queue = &object_of<CompletionQueue>(other);
  endpoint.has_event_queue |= other->fclass == FI_CLASS_EQ;
  return 0;
}

int enable(fid* handle, int command, void* /*argument*/) {
  auto& endpoint = object_of<Endpoint>(handle);
  if (command != FI_ENABLE || endpoint.queue == nullptr) return -FI_EINVAL;
  endpoint.domain->expect(endpoint.has_event_queue, "without an event queue, EFA aborts the process over an error");
  if (ucp_worker_create(endpoint.domain->context, nullptr, &endpoint.worker) != UCS_OK) return -FI_EMFILE;
  ucp_am_handler_param_t handler{};
  handler.arg = &endpoint;
  handler.cb = [](void* self, const void*, size_t, void* data, size_t length, const ucp_am_recv_param_t*) {
    static_cast<Endpoint*>(self)->arrived.emplace_back(static_cast<const char*>(data), length);
    return UCS_OK;
  };
  ucp_worker_set_am_recv_handler(endpoint.worker, &handler);
  ucp_worker_attr_t attributes{};
  ucp_worker_query(endpoint.worker, &attributes);
  endpoint.address.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(endpoint.worker, attributes.address);
  endpoint.queue->endpoints.insert(&endpoint);
  return 0;
}

int get_name(fid* handle, void* name, size_t* length) {
  *length = object_of<Endpoint>(handle).address.copy(static_cast<char*>(name), *length);
  return 0;
}

int get_option(fid* /*endpoint*/, int /*level*/, int option, void* value, size_t* /*length*/) {
  if (option != kEmulatedRead && option != kEmulatedWrite) return -FI_ENOPROTOOPT;
  *static_cast<bool*>(value) = false;
  return 0;
}

int insert_address(fid_av* handle, const void* address, size_t /*count*/, fi_addr_t* inserted, uint64_t /*flags*/,
                   void* /*context*/) {
  Endpoint& endpoint = *object_of<Addresses>(handle).endpoint;
  ucp_ep_params_t parameters{};
  parameters.address = static_cast<const ucp_address_t*>(address);
  *inserted = 0;
  return endpoint.peer == nullptr && ucp_ep_create(endpoint.worker, &parameters, &endpoint.peer) == UCS_OK ? 1 : 0;
}

ssize_t post_receive(fid_ep* handle, void* buffer, size_t length, void* descriptor, fi_addr_t /*source*/,
                     void* context) {
  auto& endpoint = object_of<Endpoint>(handle);
  Operation* operation = endpoint.begin(context, buffer, length, descriptor, FI_RECV);
  if (operation == nullptr) return -FI_EAGAIN;
  endpoint.receives.push_back(operation);
  return 0;
}

ssize_t post_send(fid_ep* handle, const void* buffer, size_t length, void* descriptor, fi_addr_t /*peer*/,
                  void* context) {
  auto& endpoint = object_of<Endpoint>(handle);
  // The bytes go as UCX's data, behind an empty header.
  return endpoint.transmit(endpoint.begin(context, buffer, length, descriptor, FI_SEND),
                           [&](const ucp_request_param_t& parameters) {
                             return ucp_am_send_nbx(endpoint.peer, 0, "", 0, buffer, length, &parameters);
                           });
}

ssize_t post_read(fid_ep* handle, void* buffer, size_t length, void* descriptor, fi_addr_t /*peer*/, uint64_t source,
                  uint64_t key, void* context) {
  auto& endpoint = object_of<Endpoint>(handle);
  return endpoint.transmit(
      endpoint.begin(context, buffer, length, descriptor, FI_READ), [&](const ucp_request_param_t& parameters) {
        ucp_rkey_h unpacked = endpoint.key_numbered(key);
        return unpacked != nullptr ? ucp_get_nbx(endpoint.peer, buffer, length, source, unpacked, &parameters)
                                   : UCS_STATUS_PTR(UCS_ERR_CONNECTION_RESET);
      });
}

ssize_t post_write(fid_ep* handle, const fi_msg_rma* message, uint64_t flags) {
  auto& endpoint = object_of<Endpoint>(handle);
  const iovec& source = *message->msg_iov;
  return endpoint.transmit(endpoint.begin(message->context, source.iov_base, source.iov_len, *message->desc, FI_WRITE),
                           [&](const ucp_request_param_t& parameters) {
                             ucp_rkey_h key = endpoint.key_numbered(message->rma_iov->key);
                             if (key == nullptr) return UCS_STATUS_PTR(UCS_ERR_CONNECTION_RESET);
                             ucs_status_ptr_t result = ucp_put_nbx(endpoint.peer, source.iov_base, source.iov_len,
                                                                   message->rma_iov->addr, key, &parameters);
                             return result == nullptr && (flags & FI_DELIVERY_COMPLETE) != 0
                                        ? ucp_ep_flush_nbx(endpoint.peer, &parameters)
                                        : result;
                           });
}

}  // namespace

void progress(Endpoint& endpoint) {
  ucp_worker_progress(endpoint.worker);
  for (; !endpoint.arrived.empty() && !endpoint.receives.empty();
       endpoint.arrived.pop_front(), endpoint.receives.pop_front()) {
    Operation& receive = *endpoint.receives.front();
    endpoint.domain->expect(endpoint.arrived.front().size() <= receive.length, "a message is longer than its buffer");
    receive.length = endpoint.arrived.front().copy(static_cast<char*>(receive.buffer), receive.length);
    endpoint.end(receive, UCS_OK);
  }
}

int open_addresses(fid_domain* /*domain*/, fi_av_attr* /*attributes*/, fid_av** made, void* /*context*/) {
  static fi_ops_av calls = [] {
    fi_ops_av table{};
    table.insert = insert_address;
    return table;
  }();
  *made = new Addresses{{{FI_CLASS_AV, nullptr, deleting_ops<Addresses>()}, &calls}};
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** made, void* /*context*/) {
  struct Calls {
    Calls() {
      object.bind = bind_to_endpoint;
      object.control = enable;
      options.getopt = get_option;
      options.setopt = [](fid*, int, int, const void*, size_t) { return 0; };
      names.getname = get_name;
      messages.recv = post_receive;
      messages.send = post_send;
      memory.read = post_read;
      memory.writemsg = post_write;
    }

    fi_ops object = *deleting_ops<Endpoint>();
    fi_ops_ep options{};
    fi_ops_cm names{};
    fi_ops_msg messages{};
    fi_ops_rma memory{};
  };
  static Calls calls;
  fid_ep handle{};
  handle.fid = {FI_CLASS_EP, nullptr, &calls.object};
  handle.ops = &calls.options;
  handle.cm = &calls.names;
  handle.msg = &calls.messages;
  handle.rma = &calls.memory;
  ++object_of<Domain>(domain).users;
  *made = new Endpoint{handle, &object_of<Domain>(domain)};
  return 0;
}

}  // namespace fake_efa
