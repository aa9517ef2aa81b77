#pragma once

#include <memory>

#include "platform/cuda/driver.h"
#include "platform/gpu.h"

namespace tensorferry::detail {

std::unique_ptr<GpuLauncher> make_cuda_launcher(CUcontext context, CUdevice device);

}  // namespace tensorferry::detail
