#include "agent/connection.h"

#include <algorithm>

#include "agent/transport_dial.h"

namespace tensorferry::detail {
namespace {

using Kind = Verdict::Kind;

// Lists why each path cannot be used.
class PathReasons {
 public:
  void add(Path path, const Verdict& verdict) {
    text_ += fmt::format("{}{}: {}", text_.empty() ? "" : "; ", to_string(path), verdict.reason);
    if (code_ == Reason::None && verdict.kind == Kind::Rejected) code_ = verdict.reason_code;
  }

  const std::string& text() const { return text_; }
  // Of the fastest path that was meant to work.
  Reason code() const { return code_; }

 private:
  std::string text_;
  Reason code_ = Reason::None;
};

PathReport report_of(Path path, const Verdict& verdict) {
  return {path, verdict.kind == Kind::Usable, verdict.reason, {}, false, verdict.reason_code};
}

PathReport report_of_slow(Path path, const Route& route, const Error& slowness) {
  return {path, true, slowness.what(), route.mechanism(), true, slowness.reason()};
}

}  // namespace

Connection::Connection(const Services& services, const Contact& self, const TransportList& transports,
                       const Contact& peer, ConnectRequest request, Events events)
    : services_(services), self_(self), peer_(peer), request_(std::move(request)), events_(std::move(events)) {
  for (const TransportList::Entry& entry : transports) {
    TransportDial* dial = dials_.emplace_back(std::make_unique<TransportDial>(*this, entry)).get();
    for (const PathInfo& info : entry.type.paths) {
      if (info.is_opt_in && !self.paths.contains(info.path)) continue;
      candidates_.push_back({info.path, dial, first_look(*entry.transport, info.path)});
    }
  }
  std::ranges::sort(candidates_, {}, [](const Candidate& each) { return info_of(each.path).rank; });
}

Connection::~Connection() = default;

Verdict Connection::first_look(const Transport& transport, Path path) const {
  if (!self_.paths.contains(path)) {
    return {Kind::Unsuited, "it is not among this agent's allowed paths", Reason::NotAllowedHere};
  }
  Verdict verdict = transport.judge(path, peer_);
  if (verdict.kind == Kind::Unsuited || peer_.paths.contains(path)) return verdict;
  return {Kind::Rejected, "it is not among the peer's allowed paths", Reason::NotAllowedAtPeer};
}

void Connection::open() {
  services_.loop.assert_in_loop();
  const auto self = shared_from_this();
  if (const MaybeError failure = error_from([this] { dial_next(); })) lose(*failure, false);
}

void Connection::dial_next() {
  while (dials_begun_ < dials_.size()) {
    TransportDial& dial = *dials_[dials_begun_++];
    if (is_needed(dial)) return dial.begin();
  }
  become_ready();
}

bool Connection::is_needed(const TransportDial& dial) {
  const Candidate* universal = nullptr;
  bool needed = false;
  for (Candidate& candidate : candidates_) {
    if (candidate.route && candidate.route->carries_all_memory()) universal = &candidate;
    if (candidate.dial != &dial || candidate.verdict.kind == Kind::Unsuited) continue;
    if (universal != nullptr) {
      candidate.was_skipped = candidate.is_worth_trying();
      candidate.verdict = {Kind::Unsuited,
                           fmt::format("not needed: {} carries every kind of memory", to_string(universal->path))};
    }
    needed |= candidate.is_worth_trying();
  }
  return needed;
}

void Connection::become_ready() {
  if (first_link_) {
    state_ = State::Ready;
    for (const auto& dial : dials_) dial->retry_later();
    return Task(events_.changed)();
  }
  for (const auto& dial : dials_) {
    if (const MaybeError shortage = dial->temporary_failure()) return lose(*shortage, false);
  }
  PathReasons reasons;
  for (const Candidate& candidate : candidates_) reasons.add(candidate.path, candidate.verdict);
  lose(make_error({ErrorCode::NoPath, reasons.code()}, "no path reaches the peer ({})", reasons.text()), false);
}

void Connection::reject_all(const Error& reason) {
  for (Candidate& candidate : candidates_) {
    candidate.route.reset();
    if (candidate.is_worth_trying()) ignore_error([&] { candidate.verdict = Verdict::rejected(reason); });
  }
}

void Connection::lose(const Error& reason, bool gone) {
  if (state_ == State::Closed) return;
  const auto self = shared_from_this();
  state_ = State::Closed;
  reject_all(reason);
  // The links must close even if there is no memory to tell of it.
  const MaybeError untold = error_from([&] { events_.lost(reason, gone); });
  close(reason);
  if (untold) throw Error(*untold);
}

void Connection::close(const Error& reason) {
  services_.loop.assert_in_loop();
  state_ = State::Closed;
  reject_all(reason);
  first_link_.reset();
  for (const auto& dial : dials_) dial->close(reason);
}

std::optional<Connection::Choice> Connection::choose(const Plan& plan) {
  services_.loop.assert_in_loop();
  if (state_ != State::Ready) return std::nullopt;
  std::optional<PathReport> passed_over;
  std::vector<Verdict> refusals;
  for (const Candidate& candidate : candidates_) {
    const Path path = candidate.path;
    Route* route = candidate.route.get();
    if (route == nullptr && candidate.verdict.kind == Kind::Unsuited) continue;
    if (candidate.dial->transport().mismatch(path, plan) != nullptr) continue;
    Verdict verdict;
    const auto admit = plan.is_for_kernels ? &Route::admit_kernels : &Route::admit;
    if (const MaybeError failure =
            error_from([&] { verdict = route != nullptr ? (route->*admit)(plan) : candidate.verdict; })) {
      if (failure->code() != ErrorCode::Stale) throw Error(*failure);
      return Choice{path, nullptr, std::nullopt, failure, first_link_};
    }
    if (verdict.kind == Kind::Pending) return std::nullopt;
    if (route != nullptr && verdict.kind == Kind::Usable) {
      if (const MaybeError slowness = route->slowness()) passed_over = report_of_slow(path, *route, *slowness);
      const Candidate* chosen =
          passed_over && plan.has_vram() && route->stages_vram_in_host() ? prefer_rdma_to(candidate) : &candidate;
      if (chosen == nullptr) return std::nullopt;
      return Choice{chosen->path, chosen->route.get(), std::move(passed_over), std::nullopt, first_link_};
    }
    if (!passed_over && verdict.kind == Kind::Rejected) passed_over = report_of(path, verdict);
    if (route != nullptr) refusals.push_back(std::move(verdict));
  }
  throw no_path_for(plan, refusals);
}

const Connection::Candidate* Connection::prefer_rdma_to(const Candidate& staging) {
  for (Candidate& candidate : std::span(candidates_).subspan(&staging - candidates_.data() + 1)) {
    if (!info_of(candidate.path).reaches_vram) continue;
    if (candidate.route && candidate.route->has_rdma()) return &candidate;
    if (std::exchange(candidate.was_skipped, false)) {
      candidate.verdict = {};
      candidate.dial->begin_late();
    }
    if (candidate.dial->is_awaited()) return nullptr;
  }
  return &staging;
}

Error Connection::no_path_for(const Plan& plan, std::span<const Verdict> refusals) const {
  PathReasons reasons;
  ErrorCode code = ErrorCode::NoPath;
  auto refusal = refusals.begin();
  for (const Candidate& candidate : candidates_) {
    const char* mismatch = candidate.dial->transport().mismatch(candidate.path, plan);
    Verdict verdict = candidate.verdict;
    if (candidate.route) verdict = mismatch != nullptr ? Verdict{Kind::Unsuited, mismatch} : *refusal++;
    reasons.add(candidate.path, verdict);
    if (mismatch == nullptr) code = verdict.temporary_cause.value_or(code);
  }
  return make_error({code, reasons.code()}, "no allowed path can carry it ({})", reasons.text());
}

std::optional<std::vector<PathReport>> Connection::probe(std::span<const RegionRef> remote_regions) {
  services_.loop.assert_in_loop();
  if (state_ == State::Dialing) return std::nullopt;
  std::vector<PathReport> reports;
  for (const Candidate& candidate : candidates_) {
    Route* route = candidate.route.get();
    const Verdict verdict = route != nullptr ? route->probe(remote_regions) : candidate.verdict;
    if (verdict.kind == Kind::Pending || (route == nullptr && candidate.is_worth_trying())) return std::nullopt;
    PathReport& report = reports.emplace_back(report_of(candidate.path, verdict));
    if (route == nullptr) continue;
    report.transport = route->mechanism();
    if (const MaybeError slowness = route->slowness()) report = report_of_slow(candidate.path, *route, *slowness);
  }
  return reports;
}

}  // namespace tensorferry::detail
