#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/descriptor.h"
#include "platform/cufile.h"

namespace tensorferry::detail {

// With the code that suits the errno.
Error file_error(int number);

// A path that opens the descriptor's file anew, even if that has no name.
inline std::string descriptor_link(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

struct FileIdentity {
  explicit FileIdentity(const struct stat& status) : device(status.st_dev), inode(status.st_ino) {}
  bool operator==(const FileIdentity&) const = default;

  dev_t device;
  ino_t inode;
};

class OpenFiles;

// A file while it is open. Thread-safe.
class OpenFile {
 public:
  // `own` is empty if the descriptor is the application's.
  OpenFile(OpenFiles& files, int descriptor, UniqueFd own);

  int fd() const { return fd_; }
  bool is_direct() const { return (flags_ & O_DIRECT) != 0; }
  bool is_writable() const { return (flags_ & O_ACCMODE) != O_RDONLY; }
  const FileIdentity& identity() const { return identity_; }

  // The same file through the page cache.
  int cached_fd();
  // Throws cuFile's refusal, each time.
  const CuFileHandle& cufile(Gpu& gpu);

 private:
  OpenFiles& files_;
  const int fd_;
  const UniqueFd own_;
  const int flags_;
  const FileIdentity identity_;

  std::mutex mutex_;
  UniqueFd cached_;
  std::optional<CuFileHandle> cufile_;
  Outcome cufile_refusal_;
};

// Keeps the files that were used last open, within a small share of the process's descriptors. Thread-safe.
class OpenFiles {
 public:
  using Key = const void*;

  // As open(2), but it gives up idle files when descriptors run out.
  int open(const char* path, int flags);

  // Null if it is not there.
  std::shared_ptr<OpenFile> find(Key key);
  void keep(Key key, std::shared_ptr<OpenFile> file);
  void forget(Key key);
  void clear();

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<OpenFile>>>;

  // The caller closes them, outside the lock: closing can take long.
  void move_out(Key key, Entries& removed);

  std::mutex mutex_;
  Entries newest_first_;
  std::unordered_map<Key, Entries::iterator> places_;
};

}  // namespace tensorferry::detail
