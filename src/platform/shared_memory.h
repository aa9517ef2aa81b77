#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.h"

namespace tensorferry::detail {

// An anonymous memory file, mapped. It needs no /dev/shm and cannot outlive its users; its size is sealed, so a
// peer cannot truncate it under us. Pages cost memory only once they are touched.
class SharedMemory {
 public:
  static std::shared_ptr<SharedMemory> create(size_t size);

  // A process maps a file once, however many regions lie in it. One address also lets race detectors follow it.
  static std::shared_ptr<SharedMemory> open(const UniqueFd& file, size_t least_size);

  // The memory from create() that holds the whole range, if there is any.
  static std::shared_ptr<SharedMemory> find(uint64_t address, uint64_t length);

  SharedMemory(int fd, size_t size);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  uint64_t address() const { return reinterpret_cast<uint64_t>(data_); }
  size_t size() const { return size_; }

  // The creator's descriptor, which it may close once no more peers will be invited.
  int fd() const { return file_.get(); }
  void close_file() { file_ = {}; }

 private:
  UniqueFd file_;
  std::byte* data_;
  size_t size_;
  ino_t inode_ = 0;
};

}  // namespace tensorferry::detail
