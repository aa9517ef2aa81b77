// A whole dispatch in the rank-major layout. See rank_major_call.cuh.
#include "moe/cuda/rank_major_call.cuh"
#include "moe/cuda/rank_major_tokens.cuh"
#include "moe/cuda/reclaim.cuh"
#include "moe/cuda/segments.cuh"

namespace tensorferry::detail::moe::rank_major::dispatch {

// This rank's own rows go straight to the output, so its message counts as absent. Its header has not been read.
struct PeersOnly : DispatchReceive {
  __device__ static PeerRows describe(const Dispatch& phase, PeerStep<Device>& step) {
    return step.sync.peer() == phase.group.rank ? PeerRows{} : DispatchReceive::describe(phase, step);
  }
};

struct Shared {
  Tokens tokens;
  Outgoing outgoing;
  std::array<bool, kWarp> exposes;
  BlockPeers incoming;
};

// This rank has no part in its own call if too many operations are in flight.
__device__ __forceinline__ uint32_t own_rows_of(const Group& group, const Shared& shared) {
  return shared.outgoing.messages[group.rank] == nullptr ? 0 : shared.tokens.own_count;
}

// For all workers. Visits a share of the choices with `visit(token, k, pick, row)`, where `row` is the token's in the
// message, or kNoRow.
template <class Visit>
__device__ __forceinline__ void for_each_pick(const Dispatch& phase, const Tokens& tokens, const TokensForRank& members,
                                              Share warps, Visit visit) {
  const uint32_t bits = phase.geometry.top_k_bits;
#pragma unroll 1
  for (uint32_t first = warps.index * kWarp; first < phase.tokens << bits; first += warps.count * kWarp) {
    const uint32_t index = first + lane_index();
    const uint32_t row = members.row_of(index >> bits);
    const uint32_t k = index & bits_below(bits);
    if (index >> bits < phase.tokens && k < phase.geometry.top_k) visit(index >> bits, k, tokens.picks[index], row);
  }
}

// For all workers. Copies a share of the rows that go to one rank, each to `target_of(row)`.
template <bool kIsOutput, class TargetOf>
__device__ __forceinline__ void copy_tokens(const Dispatch& phase, const TokensForRank& members, Share warps,
                                            TargetOf target_of) {
  const uint32_t segments = CopySegment::count(phase.geometry);
#pragma unroll 1
  for (uint32_t unit = warps.index; unit < phase.tokens * segments; unit += warps.count) {
    const uint32_t token = divide_small(unit, segments);
    const uint32_t row = members.row_of(token);
    if (row == TokensForRank::kNoRow) continue;
    const Target target = target_of(row);
    CopySegment::move<kIsOutput>(phase, phase.source_of(token), {&target, 1}, unit - token * segments);
  }
}

__device__ __forceinline__ ReturnSlot& return_slot_of(const Dispatch& phase, uint32_t token, uint32_t k) {
  return phase.routing.return_slots[token * phase.geometry.top_k + k];
}

// It also notes where the peer's results will come back.
__device__ __forceinline__ void write_message(const Dispatch& phase, const Shared& shared, uint32_t peer,
                                              std::byte* message, Share part) {
  const Geometry& geometry = phase.geometry;
  const TokensForRank members(phase, shared.tokens, peer);
  const uint32_t warps = worker_count() / kWarp;
  const uint32_t warp = threadIdx.x / kWarp;
  if (message != nullptr && !shared.exposes[peer]) {
    copy_tokens<false>(phase, members, {(warps - 1 - warp) * part.count + part.index, warps * part.count},
                       [&](uint32_t row) { return target_in_message(geometry, message + geometry.offset_of(row)); });
  }
  const auto write_choice = [&](uint32_t token, uint32_t k, Pick pick, uint32_t row) {
    if (pick.opens_rank && pick.rank == peer) return_slot_of(phase, token, k) = ReturnSlot::at(peer, row);
    if (row == TokensForRank::kNoRow || message == nullptr) return;
    store_vector(choices_in(geometry, message + geometry.offset_of(row)) + k,
                 with_bits_of<uint4>(Choice{pick.expert, 0, token, row, pick.weight}));
  };
  for_each_pick(phase, shared.tokens, members, {warp * part.count + part.index, warps * part.count}, write_choice);
  if (part.index != 0 || warp != warps / 2) return;
  if (lane_index() == 0) write_header<Device>(phase, peer, message, shared.exposes[peer], members.count(), 0);
#pragma unroll 2
  for (uint32_t expert = lane_index(); expert < geometry.experts_per_rank && message != nullptr; expert += kWarp) {
    expert_counts_in(message)[expert] = shared.tokens.expert_counts[peer * geometry.experts_per_rank + expert];
  }
}

__device__ __forceinline__ Share warp_among_choices() {
  return {threadIdx.x / kWarp * gridDim.x + blockIdx.x, worker_count() / kWarp * gridDim.x};
}

__device__ __forceinline__ void deliver_own_tokens(const Dispatch& phase, const Shared& shared) {
  const uint32_t rank = phase.group.rank;
  const TokensForRank members(phase, shared.tokens, rank);
  const bool takes_part = shared.outgoing.messages[rank] != nullptr;
  if (takes_part) {
    copy_tokens<true>(phase, members, warp_among_rows(),
                      [&](uint32_t row) { return target_in_output(phase, rank * phase.geometry.max_tokens + row, 0); });
  }
  const auto deliver_choice = [&](uint32_t token, uint32_t k, Pick pick, uint32_t row) {
    if (!pick.opens_rank) return_slot_of(phase, token, k) = {};
    if (pick.opens_rank && pick.rank == rank) return_slot_of(phase, token, k) = ReturnSlot::at(rank, row);
    if (row != TokensForRank::kNoRow && takes_part) {
      place_choice(phase, {}, rank, row, nullptr, k, {pick.expert, 0, token, row, pick.weight});
    }
  };
  for_each_pick(phase, shared.tokens, members, warp_among_choices(), deliver_choice);
}

// For all workers. Visits each choice in the first `rows` of every rank's part of the output, as `visit(rank, row, k)`.
// A choice has the same thread however many rows are visited.
template <class Visit>
__device__ __forceinline__ void for_each_output_choice(const Dispatch& phase, uint32_t rows, Visit visit) {
  const uint32_t bits = phase.geometry.top_k_bits;
  const uint32_t k = lane_index() & bits_below(bits);
  const Share warps = warp_among_choices();
  const uint32_t cells = k < phase.geometry.top_k ? rows * phase.group.ranks : 0;
#pragma unroll 1
  for (uint32_t cell = (warps.index * kWarp + lane_index()) >> bits; cell < cells;
       cell += warps.count * kWarp >> bits) {
    visit(cell % phase.group.ranks, cell / phase.group.ranks, k);
  }
}

// The peers' counts have yet to come, so it clears all of their rows' choices.
__device__ __forceinline__ void clear_output_choices(const Dispatch& phase, uint32_t own_rows) {
  const Geometry& geometry = phase.geometry;
  for_each_output_choice(phase, geometry.max_tokens, [&](uint32_t rank, uint32_t row, uint32_t k) {
    if (rank != phase.group.rank || row >= own_rows)
      clear_choice(phase, (rank * geometry.max_tokens + row) * geometry.top_k + k);
  });
}

// Each lane finds one segment, and then the warp copies them in turn. So exposed rows cost one more load for all 32.
__device__ __forceinline__ void receive_rows(const Dispatch& phase, const PeerRows* incoming) {
  const Geometry& geometry = phase.geometry;
  const Share warps = warp_among_rows();
  const uint32_t segments = CopySegment::count(geometry);
  const uint32_t units = incoming[phase.group.ranks].first * segments;
#pragma unroll 1
  for (uint32_t first = warps.index; first < units; first += kWarp * warps.count) {
    const uint32_t unit = lesser(first + lane_index() * warps.count, units - 1);
    const uint32_t item = unit / segments;
    const uint32_t rank = rank_holding(incoming, phase.group.ranks, item);
    const uint32_t row = item - incoming[rank].first;
    std::byte* sent = incoming[rank].message + geometry.offset_of(row);
    const Source exposed = incoming[rank].exposed;
    const Source found = exposed.channels == nullptr
                             ? source_in_message(geometry, sent)
                             : exposed_row(geometry, exposed, choices_in(geometry, sent)->token);
#pragma unroll 1
    for (uint32_t lane = 0; lane < kWarp && first + lane * warps.count < units; ++lane) {
      const Source source{value_of_lane(found.channels, lane), value_of_lane(found.scales, lane)};
      const Target target = target_in_output(phase, value_of_lane(rank * geometry.max_tokens + row, lane), 0);
      CopySegment::move<true>(phase, source, {&target, 1}, value_of_lane(unit - item * segments, lane));
    }
  }
}

__device__ __forceinline__ void receive_choices(const Dispatch& phase, const PeerRows* incoming) {
  const Geometry& geometry = phase.geometry;
  const uint32_t most_rows = lesser(incoming[phase.group.ranks].first, geometry.max_tokens);
  for_each_output_choice(phase, most_rows, [&](uint32_t rank, uint32_t row, uint32_t k) {
    if (row >= rows_from(incoming, rank)) return;
    std::byte* sent = incoming[rank].message + geometry.offset_of(row);
    place_choice(phase, {}, rank, row, sent, k, with_bits_of<Choice>(load_vector(choices_in(geometry, sent) + k)));
  });
}

// For the last block, which has the least else to do.
__device__ __forceinline__ void publish_counts(const Dispatch& phase, const Shared& shared, uint32_t own_rows) {
  const Geometry& geometry = phase.geometry;
  const Group& group = phase.group;
  if (phase.out_rank_counts != nullptr && threadIdx.x < group.ranks) {
    phase.out_rank_counts[threadIdx.x] =
        threadIdx.x == group.rank ? own_rows : rows_from(shared.incoming.data(), threadIdx.x);
  }
  for_each_in({0, 1}, geometry.experts_per_rank, [&](uint32_t expert) {
    uint32_t count = own_rows == 0 ? 0 : shared.tokens.expert_counts[group.rank * geometry.experts_per_rank + expert];
#pragma unroll 1
    for (uint32_t first = 0; first < group.ranks; first += 8) {
#pragma unroll
      for (uint32_t rank = first; rank < first + 8; ++rank)
        count += read_count(geometry, shared.incoming[rank].message, expert);
    }
    if (phase.out_expert_counts != nullptr) phase.out_expert_counts[expert] = static_cast<int32_t>(count);
    count_load<Device>(phase, expert, count);
  });
}

__device__ __forceinline__ void work(const Dispatch& phase, Shared& shared) {
  const Group& group = phase.group;
  shared.outgoing.take_share(group);
  shared.tokens.clear(phase);
  sync_workers();
  await_previous_kernel();
  shared.tokens.read(phase);
  barrier_sync<kSendsPlanned>(blockDim.x);
  send_messages(group, shared.outgoing, [&](uint32_t peer, std::byte* message, Share part) {
    write_message(phase, shared, peer, message, part);
  });

  barrier_arrive<kShareSent>(blockDim.x);
  deliver_own_tokens(phase, shared);
  clear_output_choices(phase, own_rows_of(group, shared));

  barrier_sync<kPeersSynced>(blockDim.x);
  receive_rows(phase, shared.incoming.data());
  receive_choices(phase, shared.incoming.data());
  if (blockIdx.x + 1 == gridDim.x) publish_counts(phase, shared, own_rows_of(group, shared));
  barrier_arrive<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& phase, Shared& shared) {
  const Group& group = phase.group;
  const uint32_t peer = lane_index();
  PeerStep<Device> sent = begin_step<DispatchSend>(phase);
  const std::byte* peer_buffers = has_peer(group) ? buffers_of<Device>(group, peer) : nullptr;
  sent.sync = await(group, sent.sync.recorded_later());
  const bool exposes = shared.exposes[peer] = exposes_to(phase, sent.sync.link());
  const bool gets_rows = sent.sync.message() != nullptr && !exposes && peer != group.rank;
  shared.outgoing.plan(group, sent.sync, gets_rows ? phase.tokens : 0);
  barrier_arrive<kSendsPlanned>(blockDim.x);

  PeerStep<Device> step{await_together(group, sent.sync.for_own_receive(group)), {}, peer_buffers};
  describe_peers<PeersOnly>(phase, step, shared.incoming);
  barrier_sync<kShareSent>(blockDim.x);
  record_and_allow_next(group, [&] {
    const uint32_t rows = peer == group.rank ? own_rows_of(group, shared) : rows_from(shared.incoming.data(), peer);
    if (peer == group.rank) phase.routing.header->own_returns[peer] = rows;
    record_send(phase, sent.sync);
    record_receive(phase, step.sync, rows, rows);
    reset_taken_shares(group);
    reclaim_in_call(phase, step.sync);
  });
  // An owner that has ended the link takes no results, so wrong rows reach no sum.
  finish_reading(group, step.sync, true, [&] { has_exposure_ended(group, step.sync, shared.incoming[peer].exposed); });
}

__device__ __forceinline__ void run(const Dispatch& argument) {
  __shared__ Shared shared;
  Dispatch phase = as_rank_major(argument);
  phase.scale_order = ScaleOrder::Rows;
  phase.out_row_weights = nullptr;
  phase.counts_only = phase.totals_only = false;
  phase.first_token = 0;
  phase.previous = nullptr;
  is_worker() ? work(phase, shared) : link(phase, shared);
}

}  // namespace tensorferry::detail::moe::rank_major::dispatch

TENSORFERRY_KERNEL(tensorferry_rank_major_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::rank_major::dispatch::run(phase);
}
