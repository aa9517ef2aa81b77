// The host's side of a device link. tests/python/test_device_link.py has the kernels'.
#include "tensorferry/device_link.h"

#include "platform/gpu_tools.h"
#include "support.h"

namespace tensorferry::test {
namespace {

TEST(DeviceLinks, PinTheirWindowsUntilTheyClose) {
  constexpr uint64_t kBytes = 4096;
  Agent near("near", config_for({}));
  Agent far("far", config_for({}));
  const uint64_t address = detail::allocate_on_gpu(0, kBytes, false);
  const Region region = far.register_memory(reinterpret_cast<void*>(address), kBytes);
  const std::array windows{Window{}, Window{near.add_peer(far.metadata()), address, kBytes}};
  EXPECT_EQ(error_of([&] { DeviceLink(far, windows); }), ErrorCode::InvalidArgument);
  EXPECT_EQ(error_of([&] { DeviceLink(near, windows, {.timeout = Seconds(0)}); }), ErrorCode::InvalidArgument);

  DeviceLink link(near, windows);
  link.wake();
  link.check();
  EXPECT_NE(link.handle(), nullptr);
  EXPECT_FALSE(link.is_mapped(0));
  EXPECT_TRUE(link.is_mapped(1));
  EXPECT_EQ(error_of([&] { link.is_mapped(2); }), ErrorCode::InvalidArgument);

  EXPECT_EQ(error_of([&] { far.deregister(region, Seconds(0.05)); }), ErrorCode::NotStopped);
  EXPECT_EQ(error_of([&] { link.check(); }), ErrorCode::Stale);
  link.close();
  far.deregister(region);
  EXPECT_EQ(error_of([&] { link.handle(); }), ErrorCode::Released);
  EXPECT_EQ(error_of([&] { link.wake(); }), ErrorCode::Released);
  EXPECT_EQ(error_of([&] { DeviceLink(near, windows); }), ErrorCode::Stale);
}

}  // namespace
}  // namespace tensorferry::test
