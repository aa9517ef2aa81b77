#include "fabric.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <thread>

namespace fake_ucx {

void Fabric::report_misuse(const char* what) {
  ++misuses;
  std::fprintf(stderr, "fake UCX: %s\n", what);
}

WriteLock::WriteLock(Fabric& fabric) : fabric_(fabric) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
  while (fabric.is_writing.exchange(1) != 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

std::shared_ptr<Fabric> map_fabric(const std::string& folder) {
  const int file = open((folder + "/state").c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  const bool has_this_layout = lseek(file, 0, SEEK_END) == sizeof(Fabric);
  void* bytes =
      has_this_layout ? mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  close(file);
  if (bytes == MAP_FAILED) return nullptr;
  return {static_cast<Fabric*>(bytes), [](Fabric* unused) { munmap(unused, sizeof(Fabric)); }};
}

uint64_t unique_id() {
  static std::atomic<uint32_t> last{0};
  return static_cast<uint64_t>(getpid()) << 32 | ++last;
}

}  // namespace fake_ucx
