#include "one_sided.h"

#include <algorithm>
#include <cstring>

namespace fake_ucx {
namespace {

constexpr uint64_t kMostFragments = 4;

bool is_registered(const ucp_worker& worker, const ucp_request_param_t& parameters, uint64_t address, size_t length) {
  if ((parameters.op_attr_mask & UCP_OP_ATTR_FIELD_MEMH) == 0) return false;
  const Registration& local = *parameters.memh->registration;
  const bool names_type = (parameters.op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) != 0;
  return local.key.context == worker.context.id && local.key.covers(address, length) &&
         (local.key.protection & UCP_MEM_MAP_PROT_LOCAL_WRITE) != 0 &&
         (!names_type || parameters.memory_type == local.memory_type);
}

}  // namespace

std::vector<Fragment> tear(size_t length, ucp_worker& worker) {
  std::vector<Fragment> fragments;
  size_t offset = 0;
  for (uint64_t left = 2 + worker.random_below(kMostFragments - 1); offset < length; --left) {
    fragments.push_back({offset, left == 1 ? length - offset : 1 + worker.random_below(length - offset)});
    offset += fragments.back().length;
  }
  std::shuffle(fragments.begin(), fragments.end(), worker.random);
  return fragments;
}

ucs_status_t check_operation(const ucp_ep& endpoint, const ucp_rkey& key, const ucp_request_param_t& parameters,
                             uint64_t buffer, size_t length) {
  ucp_worker& worker = endpoint.worker;
  if ((worker.context.features & UCP_FEATURE_RMA) == 0 || &key.worker != &worker || key.peer != endpoint.peer.worker ||
      !is_registered(worker, parameters, buffer, length)) {
    worker.fabric.report_misuse("an operation lacks UCP_FEATURE_RMA, a key of its endpoint or a registered buffer");
    return UCS_ERR_INVALID_PARAM;
  }
  if (key.key.memory_domains == 0 || parameters.memh->registration->key.memory_domains == 0)
    worker.fabric.report_misuse(
        "an operation names memory that the NIC cannot reach, which UCX would copy in software");
  return endpoint.status;
}

}  // namespace fake_ucx

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h endpoint, const void* packed, ucp_rkey_h* unpacked) {
  ucp_worker& worker = endpoint->worker;
  const fake_ucx::Turn turn(worker);
  if (worker.fabric.refuses(fake_ucx::Refusal::KeyUnpacking)) return UCS_ERR_UNREACHABLE;
  *unpacked = new ucp_rkey{{}, worker, endpoint->peer.worker};
  std::memcpy(&(*unpacked)->key, packed, sizeof(fake_ucx::Key));
  ++worker.unpacked_keys;
  return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h key) {
  const fake_ucx::Turn turn(key->worker);
  --key->worker.unpacked_keys;
  delete key;
}
