#pragma once

#include "memory/stored_item.h"
#include "paths/file/open_file.h"
#include "tensorferry/storage.h"

namespace tensorferry::detail {

// A registered file: whichever lies at a path when it is used, or the one behind the application's descriptor.
class StoredFile final : public StoredItem {
 public:
  // Both open it, to refuse a bad one at once.
  static std::shared_ptr<StoredFile> by_path(std::shared_ptr<OpenFiles> files, const std::string& path,
                                             const FileOptions& options);
  static std::shared_ptr<StoredFile> by_descriptor(std::shared_ptr<OpenFiles> files, int descriptor,
                                                   const FileOptions& options);

  StoredFile(std::shared_ptr<OpenFiles> files, std::string file_name, int descriptor, const FileOptions& options);
  ~StoredFile() override { files_->forget(this); }

  void release() override { files_->forget(this); }

  bool wants_direct() const { return options_.direct; }
  bool is_durable() const { return options_.durable; }

  // For one step, so that a job holds no descriptor while it waits. Errors do not name the file.
  std::shared_ptr<OpenFile> open(bool may_create);

  // The kernel reports a lost write to one flush only, so this one also fails if any has since `failures_before`.
  void flush(const OpenFile& file, uint64_t failures_before);
  uint64_t failed_flushes() const { return failed_flushes_; }

 private:
  std::shared_ptr<OpenFile> open_first();
  std::shared_ptr<OpenFile> open_path(const std::string& path, bool create);
  void flush_folder() const;

  const std::shared_ptr<OpenFiles> files_;
  const int descriptor_;  // The application's; negative for a path.
  FileOptions options_;
  std::optional<FileIdentity> behind_descriptor_;

  std::mutex flush_mutex_;
  std::atomic<uint64_t> failed_flushes_{0};
  std::atomic<bool> name_is_flushed_{false};
};

}  // namespace tensorferry::detail
