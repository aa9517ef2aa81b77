// Prepared lists and transfer requests.
#include "agent_data.h"

namespace tf = tensorferry;
using tf::nixl::Refusal;

namespace {

template <class Handle>
Handle& require_handle(Handle* handle) {
  if (handle == nullptr) throw Refusal(NIXL_ERR_INVALID_PARAM, "the handle is null");
  return *handle;
}

std::optional<std::string> message_in(const nixl_opt_args_t* options) {
  if (options == nullptr) return std::nullopt;
  if (options->notif) return options->notif;
  return options->hasNotif ? std::optional(options->notifMsg) : std::nullopt;
}

nixlDlistH prepare_side(nixlAgentData& data, const std::string& owner, const nixl_xfer_dlist_t& list) {
  const bool is_local = owner.empty();
  std::optional<tf::Peer> peer = is_local ? std::nullopt : data.peer_named(owner);
  return {data.registrations.prepare(peer, list), list.getType(), is_local, std::move(peer)};
}

struct Picked {
  const nixlDlistH& side;
  tf::Indices indices = {};
};

nixlXferReqH* make_request(nixlAgentData& data, nixl_xfer_op_t operation, const Picked& local, const Picked& remote,
                           const nixl_opt_args_t* options) {
  if (!local.side.is_local || remote.side.is_local) {
    throw Refusal(NIXL_ERR_INVALID_PARAM, "the local side must be for NIXL_INIT_AGENT and the remote one for an agent");
  }
  nixlBackendH& backend = data.backends.choose(local.side.type, remote.side.type, options);
  const tf::Direction direction = operation == NIXL_READ ? tf::Direction::Read : tf::Direction::Write;
  // TensorRT-LLM reads with the files as its local side, and still means from file to memory.
  const bool is_swapped = tf::nixl::is_storage(local.side.type);
  if (is_swapped && remote.side.peer)
    throw Refusal(NIXL_ERR_NOT_FOUND, "storage is paired only with the agent's own memory");
  const Picked& near = is_swapped ? remote : local;
  const Picked& far = is_swapped ? local : remote;
  tf::Transfer transfer =
      data.agent.make_transfer(direction, near.side.pieces, far.side.pieces, near.indices, far.indices);
  return data.requests.adopt(std::unique_ptr<nixlXferReqH>(
      new nixlXferReqH{std::move(transfer), remote.side.peer, &backend, message_in(options)}));
}

// A failure is logged once, however long the program polls.
nixl_status_t poll_request(nixlAgentData& data, const char* call, const nixlXferReqH* request) {
  if (request == nullptr) return data.reporter.attempt(call, [&] { require_handle(request); });
  if (const nixl_status_t failure = request->failure; failure != NIXL_SUCCESS) return failure;
  try {
    return request->transfer.poll() ? NIXL_SUCCESS : NIXL_IN_PROG;
  } catch (const std::exception& failure) {
    return request->failure = data.report(call, failure, request->peer);
  }
}

}  // namespace

nixl_status_t nixlAgent::prepXferDlist(const std::string& owner, const nixl_xfer_dlist_t& list, nixlDlistH*& side,
                                       const nixl_opt_args_t* /*options*/) const {
  side = nullptr;
  return data_->reporter.attempt(
      __func__, [&] { side = data_->sides.adopt(std::make_unique<nixlDlistH>(prepare_side(*data_, owner, list))); });
}

nixl_status_t nixlAgent::prepXferDlist(const nixl_xfer_dlist_t& list, nixlDlistH*& side,
                                       const nixl_opt_args_t* options) const {
  return prepXferDlist(NIXL_INIT_AGENT, list, side, options);
}

nixl_status_t nixlAgent::releasedDlistH(nixlDlistH* side) const {
  return side == nullptr ? NIXL_SUCCESS : data_->reporter.attempt(__func__, [&] { data_->sides.take(side); });
}

nixl_status_t nixlAgent::makeXferReq(nixl_xfer_op_t operation, const nixlDlistH* local,
                                     const std::vector<int>& local_indices, const nixlDlistH* remote,
                                     const std::vector<int>& remote_indices, nixlXferReqH*& request,
                                     const nixl_opt_args_t* options) const {
  request = nullptr;
  return data_->reporter.attempt(__func__, [&] {
    if (local_indices.empty()) throw Refusal(NIXL_ERR_INVALID_PARAM, "there are no indices");
    request = make_request(*data_, operation, {require_handle(local), local_indices},
                           {require_handle(remote), remote_indices}, options);
  });
}

nixl_status_t nixlAgent::createXferReq(nixl_xfer_op_t operation, const nixl_xfer_dlist_t& local,
                                       const nixl_xfer_dlist_t& remote, const std::string& peer, nixlXferReqH*& request,
                                       const nixl_opt_args_t* options) const {
  request = nullptr;
  return data_->reporter.attempt(__func__, [&] {
    const nixlDlistH mine = prepare_side(*data_, NIXL_INIT_AGENT, local);
    const nixlDlistH theirs = prepare_side(*data_, peer, remote);
    request = make_request(*data_, operation, {mine}, {theirs}, options);
  });
}

nixl_status_t nixlAgent::postXferReq(nixlXferReqH* request, const nixl_opt_args_t* options) const {
  if (request == nullptr) return poll_request(*data_, __func__, request);
  try {
    std::optional<std::string> message = options == nullptr ? request->message : message_in(options);
    request->transfer.post({.notification = message});
    if (options != nullptr) request->message = std::move(message);
    request->failure = NIXL_SUCCESS;
  } catch (const std::exception& failure) {
    const nixl_status_t status = data_->report(__func__, failure, request->peer);
    if (status != NIXL_ERR_REPOST_ACTIVE) request->failure = status;
    return status;
  }
  // TensorRT-LLM takes any other answer from storage for a failure, success included.
  return request->backend->has_storage() ? NIXL_IN_PROG : poll_request(*data_, __func__, request);
}

nixl_status_t nixlAgent::getXferStatus(nixlXferReqH* request) const { return poll_request(*data_, __func__, request); }

nixl_status_t nixlAgent::getXferTelemetry(const nixlXferReqH* request, nixl_xfer_telem_t& telemetry) const {
  if (const nixl_status_t status = poll_request(*data_, __func__, request); status != NIXL_SUCCESS) return status;
  return data_->reporter.attempt(__func__, [&] {
    const tf::TransferStats stats = request->transfer.stats();
    telemetry = {stats.posted_at, std::chrono::round<chrono_period_us_t>(stats.post_time),
                 std::chrono::round<chrono_period_us_t>(std::max(stats.duration, stats.post_time)), stats.bytes,
                 stats.pieces};
  });
}

nixl_status_t nixlAgent::queryXferBackend(const nixlXferReqH* request, nixlBackendH*& backend) const {
  return data_->reporter.attempt(__func__, [&] { backend = require_handle(request).backend; });
}

nixl_status_t nixlAgent::releaseXferReq(nixlXferReqH* request) const {
  std::unique_ptr<nixlXferReqH> owned;
  const nixl_status_t status = data_->reporter.attempt(__func__, [&] {
    owned = data_->requests.take(request);
    owned->transfer.release();
  });
  if (status != NIXL_SUCCESS && owned) data_->requests.adopt(std::move(owned));
  return status;
}

nixl_status_t nixlAgent::estimateXferCost(const nixlXferReqH* /*request*/, std::chrono::microseconds& /*duration*/,
                                          std::chrono::microseconds& /*margin*/, nixl_cost_t& /*method*/,
                                          const nixl_opt_args_t* /*options*/) const {
  return data_->reporter.report(__func__, Refusal(NIXL_ERR_NOT_SUPPORTED, "there are no estimates of cost"));
}
