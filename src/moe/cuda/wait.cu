// The wait kernel of each kind of phase. See wait_kernel.cuh.
#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/combine.h"
#include "moe/protocol/repeat.h"

TENSORFERRY_KERNEL_WITH(kMostWaitThreads, tensorferry_wait_to_send_dispatch, tensorferry::detail::moe::Dispatch) {
  namespace moe = tensorferry::detail::moe;
  phase.repeats ? moe::wait_for_all<moe::RepeatSend>(phase) : moe::wait_for_all<moe::DispatchSend>(phase);
}

TENSORFERRY_KERNEL_WITH(kMostWaitThreads, tensorferry_wait_to_receive_dispatch, tensorferry::detail::moe::Dispatch) {
  namespace moe = tensorferry::detail::moe;
  phase.repeats ? moe::wait_for_all<moe::RepeatReceive>(phase) : moe::wait_for_all<moe::DispatchReceive>(phase);
}

TENSORFERRY_KERNEL_WITH(kMostWaitThreads, tensorferry_wait_to_send_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::wait_for_all<tensorferry::detail::moe::CombineSend>(phase);
}

TENSORFERRY_KERNEL_WITH(kMostWaitThreads, tensorferry_wait_to_receive_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::wait_for_all<tensorferry::detail::moe::CombineReceive>(phase);
}
