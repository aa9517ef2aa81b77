// One-sided reads. Each is torn into fragments, which are fetched and land in any order and at different times.
#include "one_sided.h"

namespace fake_ucx {
namespace {

void count_read(const ucp_worker& worker, size_t length) {
  ++worker.context.port().reads;
  worker.context.port().bytes_read += length;
}

struct Read {
  // The fragment that is on the wire lands even if the endpoint has been closed since.
  void step(const std::shared_ptr<Read>& self) {
    if (!on_the_wire.empty()) {
      if (!local->store(destination + fragments.back().offset, on_the_wire)) {
        endpoint->worker.fabric.report_misuse("memory was unmapped before a read into it had completed");
        endpoint->fail(UCS_ERR_IO_ERROR);
      }
      fragments.pop_back();
    }
    if (fragments.empty() || !endpoint->is_up() || !fetch()) return finish();
    endpoint->transmit([self] { self->step(self); });
  }

  bool fetch() {
    // UCX needs the key for as long as the read may wait for room in the NIC's queue.
    if (key_lifetime.expired()) endpoint->worker.fabric.report_misuse("a key was destroyed while a read used it");
    const bool is_allowed = key.context == endpoint->peer.context && key.covers(source, length) &&
                            (key.protection & UCP_MEM_MAP_PROT_REMOTE_READ) != 0 &&
                            !endpoint->worker.fabric.refuses(Refusal::RemoteAccess);
    land_held_back_writes(*endpoint);
    on_the_wire.resize(fragments.back().length);
    const bool is_fetched = is_allowed && key.fetch(source + fragments.back().offset, on_the_wire);
    // Asked afterwards, so that no byte is taken once the owner has closed its end.
    if (endpoint->reaches_peer() && !is_fetched) endpoint->fail(UCS_ERR_CONNECTION_RESET);  // A remote access error.
    return endpoint->is_up();
  }

  void finish() {
    if (endpoint->is_up()) count_read(endpoint->worker, length);
    endpoint->worker.complete(request, endpoint->status);
  }

  ucp_ep* endpoint = nullptr;
  RequestRef request;
  std::shared_ptr<Registration> local;
  Key key{};
  std::weak_ptr<void> key_lifetime;
  uint64_t source = 0;
  uint64_t destination = 0;
  size_t length = 0;
  std::vector<Fragment> fragments;
  std::string on_the_wire;
};

}  // namespace
}  // namespace fake_ucx

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h endpoint, void* buffer, size_t length, uint64_t source, ucp_rkey_h key,
                             const ucp_request_param_t* parameters) {
  ucp_worker& worker = endpoint->worker;
  const fake_ucx::Turn turn(worker);
  const auto destination = reinterpret_cast<uint64_t>(buffer);
  if (length == 0) return nullptr;
  if (const ucs_status_t status = fake_ucx::check_operation(*endpoint, *key, *parameters, destination, length))
    return UCS_STATUS_PTR(status);

  const fake_ucx::RequestRef request = fake_ucx::Request::make(*parameters);
  if (worker.fabric.has_free_reads != 0) {
    fake_ucx::count_read(worker, length);
    worker.complete(request, UCS_OK);
    return request.get();
  }
  const auto read = std::make_shared<fake_ucx::Read>(fake_ucx::Read{endpoint,
                                                                    request,
                                                                    parameters->memh->registration,
                                                                    key->key,
                                                                    key->lifetime,
                                                                    source,
                                                                    destination,
                                                                    length,
                                                                    fake_ucx::tear(length, worker),
                                                                    {}});
  endpoint->transmit([read] { read->step(read); });
  return request.get();
}
