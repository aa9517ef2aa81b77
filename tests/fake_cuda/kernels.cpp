// The library's kernels and those of the tests, compiled for simt.h.
#include <string_view>

#include "moe/cuda/combine.cu"
#include "moe/cuda/command.cu"
#include "moe/cuda/dispatch.cu"
#include "moe/cuda/placement.cu"
#include "moe/cuda/rank_major_combine.cu"
#include "moe/cuda/rank_major_dispatch.cu"
#include "moe/cuda/receive_repeat.cu"
#include "moe/cuda/reclaim.cu"
#include "moe/cuda/send_repeat.cu"
#include "moe/cuda/send_signalled.cu"
#include "moe/cuda/send_staged.cu"
#include "moe/cuda/summary.cu"
#include "moe/cuda/wait.cu"
#include "nccl_ep/touch_up.cu"
#include "weights/cast_kernel.cu"

// The first of these must come ahead of the second.
#include "link_built_ins.h"
// clang-format off
#include "../kernels/device_link.cu"
// clang-format on

namespace fake_cuda {
namespace {

template <class Argument>
std::function<void()> bind_to(void (*kernel)(Argument), const void* argument) {
  return [kernel, copy = *static_cast<const Argument*>(argument)] { kernel(copy); };
}

}  // namespace

std::function<void()> bind_kernel(const char* name, const void* argument) {
  const std::string_view wanted = name;
  if (wanted == "tensorferry_send_dispatch") return bind_to(tensorferry_send_dispatch, argument);
  if (wanted == "tensorferry_common_send_dispatch") return bind_to(tensorferry_common_send_dispatch, argument);
  if (wanted == "tensorferry_receive_dispatch") return bind_to(tensorferry_receive_dispatch, argument);
  if (wanted == "tensorferry_common_receive_dispatch") return bind_to(tensorferry_common_receive_dispatch, argument);
  if (wanted == "tensorferry_send_combine") return bind_to(tensorferry_send_combine, argument);
  if (wanted == "tensorferry_common_send_combine") return bind_to(tensorferry_common_send_combine, argument);
  if (wanted == "tensorferry_receive_combine") return bind_to(tensorferry_receive_combine, argument);
  if (wanted == "tensorferry_common_receive_combine") return bind_to(tensorferry_common_receive_combine, argument);
  if (wanted == "tensorferry_rank_major_dispatch") return bind_to(tensorferry_rank_major_dispatch, argument);
  if (wanted == "tensorferry_rank_major_combine") return bind_to(tensorferry_rank_major_combine, argument);
  if (wanted == "tensorferry_whole_dispatch") return bind_to(tensorferry_whole_dispatch, argument);
  if (wanted == "tensorferry_common_whole_dispatch") return bind_to(tensorferry_common_whole_dispatch, argument);
  if (wanted == "tensorferry_whole_combine") return bind_to(tensorferry_whole_combine, argument);
  if (wanted == "tensorferry_common_whole_combine") return bind_to(tensorferry_common_whole_combine, argument);
  if (wanted == "tensorferry_send_signalled") return bind_to(tensorferry_send_signalled, argument);
  if (wanted == "tensorferry_send_repeat") return bind_to(tensorferry_send_repeat, argument);
  if (wanted == "tensorferry_receive_repeat") return bind_to(tensorferry_receive_repeat, argument);
  if (wanted == "tensorferry_wait_to_send_dispatch") return bind_to(tensorferry_wait_to_send_dispatch, argument);
  if (wanted == "tensorferry_wait_to_receive_dispatch") return bind_to(tensorferry_wait_to_receive_dispatch, argument);
  if (wanted == "tensorferry_wait_to_send_combine") return bind_to(tensorferry_wait_to_send_combine, argument);
  if (wanted == "tensorferry_wait_to_receive_combine") return bind_to(tensorferry_wait_to_receive_combine, argument);
  if (wanted == "tensorferry_send_staged") return bind_to(tensorferry_send_staged, argument);
  if (wanted == "tensorferry_reclaim") return bind_to(tensorferry_reclaim, argument);
  if (wanted == "tensorferry_command") return bind_to(tensorferry_command, argument);
  if (wanted == "tensorferry_find_slots") return bind_to(tensorferry_find_slots, argument);
  if (wanted == "tensorferry_write_table") return bind_to(tensorferry_write_table, argument);
  if (wanted == "tensorferry_read_load") return bind_to(tensorferry_read_load, argument);
  if (wanted == "tensorferry_summarize") return bind_to(tensorferry_summarize, argument);
  if (wanted == "tensorferry_cast") return bind_to(tensorferry_cast, argument);
  if (wanted == "tensorferry_touch_up") return bind_to(tensorferry_touch_up, argument);
  if (wanted == "test_device_link") return bind_to(test_device_link, argument);
  return {};
}

}  // namespace fake_cuda
