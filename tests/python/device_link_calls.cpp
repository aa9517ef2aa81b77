// DeviceLink::wake(), which NIXL's memory views lack, for ctypes in test_device_link.py.
#include "tensorferry/tensorferry.h"

// Two agents, and a link from one to the other's VRAM.
struct TestLink {
  TestLink(void* address, uint64_t bytes)
      : region(far.register_memory(address, bytes)),
        window{near.add_peer(far.metadata()), reinterpret_cast<uint64_t>(address), bytes} {}

  tensorferry::Agent near{"near"};
  tensorferry::Agent far{"far"};
  tensorferry::Region region;
  tensorferry::Window window;
  tensorferry::DeviceLink link{near, {&window, 1}};
};

extern "C" {
TestLink* open_link(void* address, uint64_t bytes) { return new TestLink(address, bytes); }
void wake_link(TestLink* opened) { opened->link.wake(); }
void close_link(TestLink* opened) { delete opened; }
}
