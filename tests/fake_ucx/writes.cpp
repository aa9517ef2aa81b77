// One-sided writes. A put completes at once. Its fragments land in any order and at different times, and only a flush
// waits for them. Even then some may still be on their way to VRAM, as they can be over PCIe, until a read follows.
#include <utility>

#include "one_sided.h"

namespace fake_ucx {
namespace {

constexpr std::chrono::milliseconds kLongestHoldBack{20};
// A signal may have no read after it, and lands only while its writer polls, which stops after RdmaWorker::kAttention.
constexpr std::chrono::milliseconds kLongestHoldBackOfWord{1};

// A write that is not allowed fails the endpoint, as a remote access error does.
bool may_reach(ucp_ep& endpoint, const Key& key, uint64_t destination, size_t length) {
  if (!endpoint.reaches_peer()) return false;
  const bool is_allowed = key.context == endpoint.peer.context && key.covers(destination, length) &&
                          (key.protection & UCP_MEM_MAP_PROT_REMOTE_WRITE) != 0 &&
                          !endpoint.worker.fabric.refuses(Refusal::RemoteAccess) && key.fetch(destination, {});
  if (!is_allowed) endpoint.fail(UCS_ERR_CONNECTION_RESET);
  return is_allowed;
}

void arrive(ucp_ep& endpoint, const Key& key, uint64_t destination, const std::string& bytes) {
  ucp_worker& worker = endpoint.worker;
  const Task land = [&worker, key, destination, bytes] {
    const WriteLock lock(worker.fabric);
    key.deposit(destination, bytes);
  };
  if (may_reach(endpoint, key, destination, bytes.size())) {
    worker.context.port().bytes_written += bytes.size();
    if (key.is_vram() && worker.random_below(2) == 0) {
      endpoint.held_back_writes.push_back(land);
      worker.after(bytes.size() == sizeof(uint64_t) ? kLongestHoldBackOfWord : kLongestHoldBack,
                   [held = endpoint.shared_from_this()] { land_held_back_writes(*held); });
    } else {
      land();
    }
  }
  if (--endpoint.unacknowledged_fragments > 0) return;
  for (const RequestRef& flush : std::exchange(endpoint.flushes, {})) worker.complete(flush, endpoint.status);
}

}  // namespace

void land_held_back_writes(ucp_ep& endpoint) {
  for (const Task& land : std::exchange(endpoint.held_back_writes, {})) land();
}

}  // namespace fake_ucx

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h endpoint, const void* buffer, size_t length, uint64_t destination, ucp_rkey_h key,
                             const ucp_request_param_t* parameters) {
  const fake_ucx::Turn turn(endpoint->worker);
  const auto source = reinterpret_cast<uint64_t>(buffer);
  if (const ucs_status_t status = fake_ucx::check_operation(*endpoint, *key, *parameters, source, length))
    return UCS_STATUS_PTR(status);
  const fake_ucx::Key& local = parameters->memh->registration->key;
  const bool is_word = length == sizeof(uint64_t) && destination % length == 0;
  for (const fake_ucx::Fragment fragment :
       is_word ? std::vector<fake_ucx::Fragment>{{0, length}} : fake_ucx::tear(length, endpoint->worker)) {
    ++endpoint->unacknowledged_fragments;
    endpoint->transmit([endpoint, remote = key->key, at = destination + fragment.offset,
                        bytes = std::string(local.view + (source - local.address) + fragment.offset, fragment.length)] {
      fake_ucx::arrive(*endpoint, remote, at, bytes);
    });
  }
  return nullptr;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h endpoint, const ucp_request_param_t* parameters) {
  const fake_ucx::Turn turn(endpoint->worker);
  if (endpoint->unacknowledged_fragments == 0) return UCS_STATUS_PTR(endpoint->status);
  return endpoint->flushes.emplace_back(fake_ucx::Request::make(*parameters)).get();
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h endpoint, ucp_atomic_op_t operation, const void* buffer, size_t /*count*/,
                                   uint64_t destination, ucp_rkey_h key, const ucp_request_param_t* parameters) {
  ucp_worker& worker = endpoint->worker;
  const fake_ucx::Turn turn(worker);
  if ((worker.context.features & UCP_FEATURE_AMO64) == 0 || operation != UCP_ATOMIC_OP_ADD ||
      destination % sizeof(uint64_t) != 0 || (parameters->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH) != 0)
    worker.fabric.report_misuse(
        "an atomic operation is no aligned addition, lacks its feature or names a registration");
  const fake_ucx::RequestRef request = fake_ucx::Request::make(*parameters);
  endpoint->transmit(
      [endpoint, request, remote = key->key, destination, addend = *static_cast<const uint64_t*>(buffer)] {
        if (fake_ucx::may_reach(*endpoint, remote, destination, sizeof addend)) {
          const fake_ucx::WriteLock lock(endpoint->worker.fabric);
          uint64_t word = 0;
          const std::span bytes(reinterpret_cast<char*>(&word), sizeof word);
          remote.fetch(destination, bytes);
          word += addend;
          remote.deposit(destination, bytes);
        }
        endpoint->worker.complete(request, endpoint->status);
      });
  return request.get();
}
