#include "platform/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

namespace tensorferry::detail {
namespace {

struct Created {
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<SharedMemory>> by_address;
  std::map<ino_t, std::weak_ptr<SharedMemory>> by_inode;
};

// Never destroyed: memory may be freed while the process exits.
Created& created() {
  static auto* const instance = new Created;
  return *instance;
}

struct stat status_of(int fd) {
  struct stat status {};
  check_system(fstat(fd, &status), "inspect shared memory");
  return status;
}

}  // namespace

SharedMemory::SharedMemory(int fd, size_t size)
    : data_(static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))), size_(size) {
  if (data_ == MAP_FAILED) fail(ErrorCode::System, "cannot map {} bytes of shared memory: {}", size, errno_text());
}

SharedMemory::~SharedMemory() {
  if (created_inode_ != 0) {
    const std::lock_guard lock(created().mutex);
    created().by_address.erase(address());
    created().by_inode.erase(created_inode_);
  }
  munmap(data_, size_);
}

std::shared_ptr<SharedMemory> SharedMemory::create(size_t size) {
  UniqueFd file(check_system(memfd_create("tensorferry", MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory"));
  check_system(ftruncate(file.get(), static_cast<off_t>(size)), "size shared memory");
  check_system(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "seal shared memory");
  auto memory = std::make_shared<SharedMemory>(file.get(), size);
  memory->created_inode_ = status_of(file.get()).st_ino;
  memory->file_ = std::move(file);
  const std::lock_guard lock(created().mutex);
  created().by_address[memory->address()] = memory;
  created().by_inode[memory->created_inode_] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::open(const UniqueFd& file, size_t least_size) {
  const struct stat status = status_of(file.get());
  const auto size = static_cast<size_t>(status.st_size);
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (size < least_size || seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    fail(ErrorCode::Refused, "the peer's shared memory is too small or not sealed");
  }
  {
    const std::lock_guard lock(created().mutex);
    if (const auto found = created().by_inode.find(status.st_ino); found != created().by_inode.end()) {
      if (auto memory = found->second.lock()) return memory;
    }
  }
  return std::make_shared<SharedMemory>(file.get(), size);
}

std::shared_ptr<SharedMemory> SharedMemory::find(uint64_t address, uint64_t length) {
  std::shared_ptr<SharedMemory> memory;
  {
    const std::lock_guard lock(created().mutex);
    const auto after = created().by_address.upper_bound(address);
    if (after != created().by_address.begin()) memory = std::prev(after)->second.lock();
  }
  return memory && address + length <= memory->address() + memory->size() ? memory : nullptr;
}

}  // namespace tensorferry::detail
