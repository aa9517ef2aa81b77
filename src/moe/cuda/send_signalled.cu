// A combine's send phase that sends each row once its signal has come, in whatever order that is. Each lane watches one
// row, and the whole warp sends a row that is ready. No warp waits for another.
#include "moe/cuda/returns.cuh"
#include "moe/cuda/segments.cuh"
#include "moe/protocol/row_signals.h"

namespace tensorferry::detail::moe::send_signalled {

template <class Segment>
__device__ __forceinline__ void move_row(const Combine& phase, const Source& source, const Target& target) {
#pragma unroll 1
  for (uint32_t segment = 0; segment < Segment::count(phase.geometry); ++segment) {
    Segment::move(phase, source, {&target, 1}, segment);
  }
}

// For whole warps. Sends the rows of the `lanes`, or NaN in their place.
__device__ __forceinline__ void send_rows(const Combine& phase, uint32_t lanes, int32_t own_row, std::byte* own_target,
                                          bool are_signalled) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const uint32_t lane = __ffs(lanes) - 1;
    const Source source = phase.source_of(__shfl_sync(kAllLanes, own_row, lane));
    const Target target = target_in_message(phase.geometry, value_of_lane(own_target, lane));
    if (!are_signalled) {
      for (uint32_t i = 0; i < CopySegment::count(phase.geometry); ++i) CopySegment::fill(phase, ~0U, {&target, 1}, i);
    } else if (phase.input.conversion == Conversion::None) {
      move_row<CopySegment>(phase, source, target);
    } else {
      move_row<Fp8Segment>(phase, source, target);
    }
  }
}

__device__ __forceinline__ void work(const Combine& phase, const PeerRows* peers) {
  const uint32_t total = await_returns(phase.group, peers);
  await_previous_kernel();

  // Neighbouring returns go to different blocks and warps, so that all have a share however few there are.
  const uint32_t warps = gridDim.x * (worker_count() / kWarp);
  SignalDeadline<Device> deadline;
#pragma unroll 1
  for (uint32_t first = threadIdx.x / kWarp * gridDim.x + blockIdx.x; first < total; first += warps * kWarp) {
    const uint32_t item = first + lane_index() * warps;
    const Return task = item < total ? find_return(phase, peers, item) : Return{};
    const int32_t row = task.row == nullptr ? -1 : task.source_rows->row;
    for (uint32_t unsent = __ballot_sync(kAllLanes, row >= 0); unsent != 0;) {
      // The clock is read first, so that a signal which came while this warp was held up still counts.
      const bool is_late = __ballot_sync(kAllLanes, lane_index() == 0 && deadline.has_passed(phase.group)) != 0;
      const bool waits = (unsent >> lane_index() & 1) != 0;
      const uint32_t ready = __ballot_sync(kAllLanes, waits && is_signalled<Device>(phase, row));
      __syncwarp();  // Orders every lane's loads of a row after the acquire by the lane that watches it.
      const uint32_t sent = ready == 0 && is_late ? unsent : ready;
      if (ready == 0 && is_late && waits) report_unsignalled<Device>(phase.group, task.rank);
      send_rows(phase, sent, row, task.row, ready != 0);
      if (sent == 0) back_off();
      unsent &= ~sent;
    }
  }
  finish_sending(phase, peers);
}

// The next kernel may not start early: it would take the SMs that the signalling kernel needs.
__device__ __forceinline__ void link(const Combine& phase, BlockPeers& peers) {
  const PeerStep<Device> step = await_credits<CombineSend>(phase, peers);
  record_once(phase.group, [&] { record_combine_send(phase, step); });
  if (!is_last_to_send(phase.group, step.sync)) return;
  tell_of_unsignalled(phase, step.sync);
  step.sync.signal();
}

__device__ __forceinline__ void run(const Combine& phase) {
  const auto finish = [&](const PeerStep<Device>& step, const PeerRows* /*peers*/) {
    record_combine_send(phase, step);
    tell_of_unsignalled(phase, step.sync);
    if (step.staged_for == nullptr) step.sync.signal();
  };
  run_phase(
      phase, [&](const PeerRows* peers) { work(phase, peers); }, [&](BlockPeers& peers) { link(phase, peers); },
      finish);
}

}  // namespace tensorferry::detail::moe::send_signalled

TENSORFERRY_KERNEL(tensorferry_send_signalled, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::send_signalled::run(phase);
}
