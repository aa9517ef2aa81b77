#include <gtest/gtest.h>

#include "platform/cuda/driver.h"
#include "tensorferry/error.h"

namespace tensorferry::test {
namespace {

TEST(Driver, OnlyARefusedKernelNamesTheDriverThatTheBuildNeeds) {
  ASSERT_NE(detail::loaded_driver(), nullptr);
  const auto names_driver = [](CUresult result) {
    try {
      detail::check_cuda(result, "load a kernel");
      return false;
    } catch (const Error& error) {
      return std::string(error.what()).find("driver for CUDA " + std::to_string(CUDA_VERSION / 1000)) !=
             std::string::npos;
    }
  };
  EXPECT_TRUE(names_driver(CUDA_ERROR_INVALID_IMAGE));
  EXPECT_TRUE(names_driver(CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
  EXPECT_FALSE(names_driver(CUDA_ERROR_OUT_OF_MEMORY));
}

}  // namespace
}  // namespace tensorferry::test
