#include "paths/common/storage_job.h"

namespace tensorferry::detail {

StorageJob::StorageJob(const Services& services, JobRef job, StorageReport& report)
    : services_(services),
      job_(std::move(job)),
      plan_(*job_->plan->storage),
      is_read_(job_->plan->is_read()),
      report_(report),
      progress_(plan_.items.size()) {
  is_bulk = job_->is_bulk;
}

void StorageJob::start_on(StoragePool& pool) {
  memory_uses_ = RegionUses::of(job_->plan->local_regions);
  for (const StoragePlan::Item& item : plan_.items) {
    ++item.stored->users;
    ++items_in_use_;
    item.stored->require_registered();
  }
  job_->on_stop = [&pool, weak = weak_from_this()] {
    if (const auto self = weak.lock()) pool.hurry(self);
  };
  pool.start(shared_from_this());
}

Task StorageJob::next_step() {
  const size_t item = next_item_;
  if (!cursor_) cursor_.emplace(plan_.items[item].pieces);
  const std::lock_guard lock(mutex_);
  Progress& progress = progress_[item];
  const bool is_skipped = job_->stopping || !progress.is_whole;
  StoredPieces pieces = is_skipped ? StoredPieces() : cut(item, *cursor_);
  ++progress.running;
  if (is_skipped || cursor_->done()) {
    progress.all_handed_out = true;
    cursor_.reset();
    next_item_ = job_->stopping ? plan_.items.size() : item + 1;
  }
  return [this, item, pieces = std::move(pieces), is_skipped] { run_step(item, pieces, is_skipped); };
}

void StorageJob::drop_steps() {
  if (!cursor_) next_item_ = plan_.items.size();
}

void StorageJob::run_step(size_t item, const StoredPieces& pieces, bool is_skipped) {
  const Outcome failure = is_skipped ? std::nullopt : attempt([&] { move(item, pieces); });
  note_failure(item, failure);
  bool is_whole = false;
  {
    const std::lock_guard lock(mutex_);
    Progress& progress = progress_[item];
    is_whole = progress.is_whole = progress.is_whole && !is_skipped && !failure;
    if (--progress.running > 0 || !progress.all_handed_out) return;
  }
  if (is_whole) {
    const Outcome incomplete = attempt([&] { complete(item); });
    note_failure(item, incomplete);
    is_whole = !incomplete;
  }
  report_.items[item].is_done = is_whole;
  if (is_whole) {
    ++job_->bytes_moved;  // Items without bytes are progress too.
  } else if (const Outcome left = attempt([&] { abandon(item); })) {
    services_.log(LogLevel::Warning, "cannot clean up after {}: {}", plan_.items[item].stored->describe(),
                  left->what());
  }
}

void StorageJob::note_failure(size_t item, const Outcome& failure) {
  if (!failure || failure->code() == ErrorCode::Cancelled) return;
  const std::lock_guard lock(mutex_);
  if (!report_.items[item].failure) report_.items[item].failure = failure;
}

void StorageJob::finish() {
  add_to(report_);
  let_go();
  const auto unfinished = std::find_if(report_.items.begin(), report_.items.end(),
                                       [](const StorageReport::Item& item) { return !item.is_done; });
  Outcome outcome;
  if (unfinished != report_.items.end()) outcome = unfinished->failure.value_or(Error(ErrorCode::Cancelled, "stopped"));
  services_.loop.run([job = job_, outcome] { job->end(outcome); });
}

void StorageJob::let_go() {
  memory_uses_.reset();
  for (; items_in_use_ > 0; --items_in_use_) --plan_.items[items_in_use_ - 1].stored->users;
}

}  // namespace tensorferry::detail
