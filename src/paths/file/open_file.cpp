#include "paths/file/open_file.h"

#include <sys/resource.h>

#include <algorithm>

namespace tensorferry::detail {
namespace {

constexpr mode_t kNewFileMode = 0644;

size_t most_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 8, 1, 1024);  // A file may have two descriptors.
}

FileIdentity identity_of_plain_file(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) throw file_error(errno);
  if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode)) {
    fail(ErrorCode::InvalidArgument, "it is neither a regular file nor a block device");
  }
  return FileIdentity(status);
}

}  // namespace

Error file_error(int number) {
  const auto is_any = [number](auto... numbers) { return ((number == numbers) || ...); };
  ErrorCode code = ErrorCode::System;
  if (is_any(ENOENT, ENOTDIR)) code = ErrorCode::NotFound;
  if (is_any(EACCES, EPERM, EROFS)) code = ErrorCode::Denied;
  if (is_any(ENOSPC, EDQUOT, EFBIG)) code = ErrorCode::NoSpace;
  if (is_any(EBADF, EISDIR, ENAMETOOLONG)) code = ErrorCode::InvalidArgument;
  return {code, errno_text(number)};
}

OpenFile::OpenFile(OpenFiles& files, int descriptor, UniqueFd own)
    : files_(files),
      fd_(descriptor),
      own_(std::move(own)),
      flags_(fcntl(descriptor, F_GETFL)),
      identity_(identity_of_plain_file(descriptor)) {
  if ((flags_ & O_APPEND) != 0) fail(ErrorCode::InvalidArgument, "with O_APPEND its writes would ignore their offsets");
}

int OpenFile::cached_fd() {
  if (!is_direct()) return fd_;
  const std::lock_guard lock(mutex_);
  if (!cached_) cached_ = UniqueFd(files_.open(descriptor_link(fd_).c_str(), flags_ & (O_ACCMODE | O_SYNC)));
  if (!cached_) throw file_error(errno);
  return cached_.get();
}

const CuFileHandle& OpenFile::cufile(Gpu& gpu) {
  const std::lock_guard lock(mutex_);
  if (!cufile_ && !cufile_refusal_) cufile_refusal_ = attempt([&] { cufile_.emplace(gpu, fd_); });
  if (cufile_refusal_) throw Error(*cufile_refusal_);
  return *cufile_;
}

int OpenFiles::open(const char* path, int flags) {
  for (bool has_made_room = false;;) {
    const int descriptor = ::open(path, flags | O_CLOEXEC | O_NOCTTY, kNewFileMode);
    if (descriptor >= 0) return descriptor;
    if (errno == EINTR) continue;
    if ((errno != EMFILE && errno != ENFILE) || std::exchange(has_made_room, true)) return -1;
    clear();
  }
}

std::shared_ptr<OpenFile> OpenFiles::find(Key key) {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(key);
  if (found == places_.end()) return nullptr;
  newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
  return found->second->second;
}

void OpenFiles::keep(Key key, std::shared_ptr<OpenFile> file) {
  const size_t most = most_open_files();
  Entries removed;
  const std::lock_guard lock(mutex_);
  move_out(key, removed);
  places_[key] = newest_first_.emplace(newest_first_.begin(), key, std::move(file));
  while (places_.size() > most) move_out(newest_first_.back().first, removed);
}

void OpenFiles::forget(Key key) {
  Entries removed;
  const std::lock_guard lock(mutex_);
  move_out(key, removed);
}

void OpenFiles::clear() {
  Entries removed;
  const std::lock_guard lock(mutex_);
  removed.swap(newest_first_);
  places_.clear();
}

void OpenFiles::move_out(Key key, Entries& removed) {
  if (const auto place = places_.extract(key)) removed.splice(removed.end(), newest_first_, place.mapped());
}

}  // namespace tensorferry::detail
