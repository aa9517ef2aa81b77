#include "platform/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

namespace tensorferry::detail {
namespace {

struct MappedFiles {
  std::map<uint64_t, std::weak_ptr<SharedMemory>> created_by_address;
  std::map<ino_t, std::weak_ptr<SharedMemory>> by_inode;
};

// A forked child inherits the mappings, and so these. Never destroyed: memory may be freed while the process exits.
constinit std::mutex mapped_files_mutex;
MappedFiles* const mapped_files = new MappedFiles;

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
  {
    const ForkSafeLock lock(mapped_files_mutex);
    mapped_files->created_by_address.erase(address());
    // The file may have been opened again since the last user of this mapping let go.
    const auto known = mapped_files->by_inode.find(inode_);
    if (known != mapped_files->by_inode.end() && known->second.expired()) mapped_files->by_inode.erase(known);
  }
  munmap(data_, size_);
}

std::shared_ptr<SharedMemory> SharedMemory::create(size_t size) {
  UniqueFd file(check_system(memfd_create("tensorferry", MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory"));
  check_system(ftruncate(file.get(), static_cast<off_t>(size)), "size shared memory");
  check_system(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "seal shared memory");
  auto memory = std::make_shared<SharedMemory>(file.get(), size);
  memory->inode_ = status_of(file.get()).st_ino;
  file.keep_in_children();
  memory->file_ = std::move(file);
  const ForkSafeLock lock(mapped_files_mutex);
  mapped_files->created_by_address[memory->address()] = memory;
  mapped_files->by_inode[memory->inode_] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::open(const UniqueFd& file, size_t least_size) {
  const struct stat status = status_of(file.get());
  const auto size = static_cast<size_t>(status.st_size);
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (size < least_size || seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    fail(ErrorCode::Refused, "the peer's shared memory is too small or not sealed");
  }
  std::shared_ptr<SharedMemory> memory;  // Outlives the lock, which its destructor takes.
  const ForkSafeLock lock(mapped_files_mutex);
  if (const auto known = mapped_files->by_inode.find(status.st_ino); known != mapped_files->by_inode.end()) {
    memory = known->second.lock();
  }
  if (memory) return memory;
  memory = std::make_shared<SharedMemory>(file.get(), size);
  memory->inode_ = status.st_ino;
  mapped_files->by_inode[status.st_ino] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::find(uint64_t address, uint64_t length) {
  std::shared_ptr<SharedMemory> memory;
  {
    const ForkSafeLock lock(mapped_files_mutex);
    const auto after = mapped_files->created_by_address.upper_bound(address);
    if (after != mapped_files->created_by_address.begin()) memory = std::prev(after)->second.lock();
  }
  return memory && address + length <= memory->address() + memory->size() ? memory : nullptr;
}

}  // namespace tensorferry::detail
