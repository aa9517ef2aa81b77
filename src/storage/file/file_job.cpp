#include "storage/file/file_job.h"

#include "storage/file/file_step.h"
#include "storage/file/stored_file.h"

namespace tensorferry::detail {
namespace {

// cuFile takes a call for each piece, where the gather kernel and one request take a thousand.
constexpr uint64_t kLeastGdsPiece = kMiB;
constexpr size_t kWritersPerFile = 3;

class FileJob final : public StorageJob {
 public:
  FileJob(const Services& services, const FilePolicy& policy, JobRef job, StorageReport& report)
      : StorageJob(services, std::move(job), report), policy_(policy), held_(plan_.items.size()) {
    const bool is_vram = job_->plan->local_place().is_vram();
    const size_t files = plan_.items.size();
    if (file_of(0).wants_direct()) {
      // A few deep queues fill a disk, and more only break up its order. Staging has a block in flight at a time.
      most_at_once = files * (is_vram ? 8 : 4);
    } else if (is_read_) {
      most_at_once = files * 2 * policy.cores;  // They mostly copy.
    } else {
      // Writers to the page cache take turns on each file. Each holds the lock for less time if its bytes were gathered
      // just before.
      stages_writes_ = job_->plan->bytes > kSegmentBytes && files * kWritersPerFile < policy.cores;
      most_at_once = files * (is_vram || stages_writes_ ? kWritersPerFile : 1);
    }
    most_midway = file_of(0).open_files().capacity();  // Each has a file open.
    // Large steps keep the disk's queue deep, and small ones spread a small transfer over the threads.
    const uint64_t share = job_->plan->bytes / std::min(most_at_once, services.config.storage_threads);
    step_bytes_ = std::clamp<uint64_t>(share / kSegmentBytes, 1, 4) * kSegmentBytes;
  }

 private:
  // A file from its first step to its last. Holding it open is what keeps all steps on one version.
  struct Held {
    std::shared_ptr<OpenFile> file;
    uint64_t failed_flushes = 0;
    bool had_name = false;
    uint64_t least_size = 0;  // As far as the pieces reach. Anything less means that it was truncated.
  };

  StoredFile& file_of(size_t item) const { return static_cast<StoredFile&>(*plan_.items[item].stored); }

  StoredPieces cut(size_t /*item*/, StoredCursor& cursor) override {
    constexpr size_t kMostExtents = 64;
    StoredPieces pieces;
    if (cursor.done()) return pieces;
    const StoredPiece first = cursor.peek();
    // The next step of an unaligned range then starts on a block.
    uint64_t room = step_bytes_ - first.offset % kFileBlock;
    for (size_t extents = 0; room > 0 && !cursor.done() && pieces.size() < kSegmentPieces;) {
      const StoredPiece next = cursor.peek();
      if (pieces.empty() || pieces.back().end() != next.offset) ++extents;
      if (next.gpu != first.gpu || extents > kMostExtents) break;
      room -= pieces.emplace_back(cursor.take(room)).length;
    }
    return pieces;
  }

  void move(size_t item, const StoredPieces& pieces) override {
    const std::shared_ptr<OpenFile> file = hold(item);
    if (pieces.empty()) return;
    require_running(*job_);  // Opening it may have taken long.
    const uint64_t bytes = total_length(pieces);
    const auto move_pieces = [&] {
      if (!try_gds(item, *file, pieces)) move_on_file_path(item, *file, pieces, bytes);
    };
    if (const MaybeError failure = error_from(move_pieces)) {
      require_intact(item);
      if (failure->code() != ErrorCode::NoSpace) throw Error(*failure);
      file_of(item).open_files().clear();  // Some of them may have been deleted to make room.
      move_pieces();
    }
    job_->bytes_moved += bytes;
    const std::lock_guard lock(held_mutex_);
    if (!is_read_) held_[item].least_size = std::max(held_[item].least_size, pieces.back().end());
  }

  void move_on_file_path(size_t item, OpenFile& file, const StoredPieces& pieces, uint64_t bytes) {
    if (file_of(item).wants_direct() && !file.is_direct()) {
      note_fallback("direct I/O", fmt::format("the file system of {} has none", file_of(item).describe()));
      indirect_bytes_ += bytes;
    }
    used_file_path_ = true;
    FileStep step(services_.gpu_queue, *job_, file);
    step.move(pieces, stages_writes_);
    indirect_bytes_ += step.indirect_bytes;
    if (step.used_uring) used_uring_ = true;
    // Containers forbid it by default, and the path is the same without it.
    if (step.uring_error != 0)
      policy_.warn_once("io_uring",
                        fmt::format("it failed, and is tried again later: {}", errno_text(step.uring_error)));
    if (is_read_ || file.is_direct() || !file_of(item).is_durable()) return;
    // A flush of gigabytes at the end would look like a stall. Errors are left to that flush.
    const uint64_t first = pieces.front().offset;
    sync_file_range(file.fd(), first, pieces.back().end() - first, SYNC_FILE_RANGE_WRITE);
  }

  // False leaves the pieces to the file path.
  bool try_gds(size_t item, OpenFile& file, const StoredPieces& pieces) {
    Gpu* gpu = pieces.front().gpu;
    const bool is_only_path = !policy_.allowed.contains(Path::File);
    if (is_only_path && gpu == nullptr)
      fail(ErrorCode::NoPath, "gds takes only VRAM, and the paths setting leaves out file");
    const StoragePlan::Item& whole = plan_.items[item];
    const bool suits = gpu != nullptr && file.is_direct() && whole.bytes / whole.pieces.size() >= kLeastGdsPiece;
    if (!is_only_path && !(suits && policy_.allowed.contains(Path::Gds))) return false;

    CuFileMode mode = CuFileMode::Compatibility;
    const MaybeError absent = error_from([&] { mode = start_cufile(*gpu); });
    // Without DMA to the GPU, cuFile stages as the file path does, and gains little if anything.
    if (!is_only_path && (absent || mode == CuFileMode::Compatibility)) return false;
    const MaybeError refusal = absent ? absent : error_from([&] { move_with_cufile(file.cufile(*gpu), pieces); });
    if (!refusal) {
      cufile_mode_ = mode;
      used_cufile_ = true;
    }
    if (refusal && (is_only_path || refusal->code() != ErrorCode::NoPath)) throw Error(*refusal);
    if (refusal) note_fallback("gds", fmt::format("for {}, {}", file_of(item).describe(), refusal->what()));
    return !refusal;
  }

  void note_fallback(std::string_view faster, const std::string& reason) {
    policy_.note_fallback(faster, reason);
    has_fallen_ = true;
  }

  void move_with_cufile(const CuFileHandle& handle, const StoredPieces& pieces) const {
    try {
      for (StoredCursor cursor(pieces); !cursor.done();) {
        require_running(*job_);
        const StoredPiece piece = cursor.peek();
        const uint64_t moved = handle.move(is_read_, *piece.gpu, piece.address, piece.length, piece.offset);
        if (moved == 0 && is_read_) fail(ErrorCode::NotFound, "it ends before a piece does, at {}", piece.end());
        if (moved == 0) throw file_error(ENOSPC);
        cursor.take(moved);
      }
    } catch (const std::system_error& error) {
      throw file_error(error.code().value());
    }
  }

  void complete(size_t item) override {
    StoredFile& stored = file_of(item);
    const Held& held = held_[item];
    if (!is_read_ && stored.is_durable()) stored.flush(*held.file, held.failed_flushes);
    require_intact(item);
    if (!is_read_) stored.require_at_path(*held.file);
    held_[item].file.reset();
  }

  void abandon(size_t item) override {
    held_[item].file.reset();
    file_of(item).release();  // It may have been deleted.
  }

  std::shared_ptr<OpenFile> hold(size_t item) {
    Held& held = held_[item];
    std::unique_lock lock(held_mutex_);
    if (held.file) {
      lock.unlock();
      require_intact(item);
      return held.file;
    }
    lock.unlock();
    StoredFile& stored = file_of(item);
    const uint64_t failed_flushes = stored.failed_flushes();
    const auto [file, status] = stored.open(!is_read_);
    lock.lock();
    if (held.file) return held.file;
    if (held_.size() > 1 && stored.is_path() &&
        found_at_.try_emplace(stored.name, file->identity()).first->second != file->identity()) {
      throw replaced_file_error();
    }
    held = {file, failed_flushes, status.has_name, std::min(status.size, plan_.items[item].end)};
    return file;
  }

  // A read goes on with a file that has lost its name, but nobody would find the bytes of a write there.
  void require_intact(size_t item) {
    std::unique_lock lock(held_mutex_);
    const Held before = held_[item];
    lock.unlock();
    const FileStatus status = file_of(item).status_of(*before.file);
    if (!is_read_ && before.had_name && !status.has_name) throw replaced_file_error();
    if (S_ISREG(status.mode) && status.size < before.least_size) {
      fail(ErrorCode::Stale, "it was truncated during the transfer");
    }
  }

  void add_to(StorageReport& report) const override {
    report.indirect_bytes = indirect_bytes_;
    report.used_fallback = has_fallen_;
    if (used_file_path_) {
      report.transport = used_uring_ ? "io_uring" : "threads";
    } else if (used_cufile_) {
      report.path = Path::Gds;
      report.transport = to_string(cufile_mode_.load());
    }
  }

  const FilePolicy& policy_;
  uint64_t step_bytes_;
  bool stages_writes_ = false;
  std::mutex held_mutex_;
  std::vector<Held> held_;
  // By path, since NIXL programs register a file once for each range.
  std::unordered_map<std::string_view, FileIdentity> found_at_;
  std::atomic<bool> used_file_path_{false};
  std::atomic<bool> has_fallen_{false};
  std::atomic<bool> used_uring_{false};
  std::atomic<bool> used_cufile_{false};  // For an atomic optional, Clang would need libatomic.
  std::atomic<CuFileMode> cufile_mode_{};
  std::atomic<uint64_t> indirect_bytes_{0};
};

}  // namespace

std::shared_ptr<StorageJob> make_file_job(const Services& services, const FilePolicy& policy, JobRef job,
                                          StorageReport& report) {
  return std::make_shared<FileJob>(services, policy, std::move(job), report);
}

}  // namespace tensorferry::detail
