#include "storage/s3/s3_client.h"

#include "base/limits.h"
#include "storage/s3/s3_retries.h"
#include "storage/storage_pool.h"

namespace tensorferry::detail {
namespace {

constexpr size_t kMostReplyText = kMiB;
// Of the clock, the region and redirects together.
constexpr unsigned kMostCorrections = 4;
// AWS allows 15 minutes, and other stores less.
constexpr auto kHarmlessSkew = 4min;

}  // namespace

S3Client::Whereabouts::Whereabouts(std::unique_ptr<AwsResolver> bucket_resolver, S3Endpoint first)
    : resolver(std::move(bucket_resolver)), latest(std::make_shared<S3Endpoint>(std::move(first))) {}

std::shared_ptr<const S3Endpoint> S3Client::Whereabouts::endpoint() const {
  const std::lock_guard lock(mutex);
  return latest;
}

S3Client::S3Client(ResolvedBucket resolved, Seconds timeout, AwsCredentials::Defer defer, const Log& log)
    : checksums{resolved.checksum_uploads, resolved.checksum_downloads},
      log_(log),
      whereabouts_(std::make_shared<Whereabouts>(std::move(resolved.resolver), std::move(resolved.endpoint))),
      credentials_(std::make_shared<AwsCredentials>(
          [place = whereabouts_](const std::atomic<bool>* stop) {
            return place->resolver->keys(*place->endpoint(), stop);
          },
          std::move(defer), resolved.keys, log)),
      ca_bundle_(std::move(resolved.ca_bundle)),
      timeout_(timeout),
      most_tries_(resolved.most_tries) {}

S3Reply S3Client::call(const S3Call& call) {
  S3Retries retries(std::min(timeout_, call.timeout.value_or(timeout_)), most_tries_);
  Attempt attempt{.longest_stall = retries.longest_stall()};
  bool has_renewed_keys = false;
  for (unsigned corrections = 0;;) {
    fail_if_stopped(call.stop);
    attempt.keys = credentials_->current(call.began_at, call.stop);
    attempt.clock_offset = clock_offset_;
    if (auto endpoint = whereabouts_->endpoint(); endpoint != attempt.endpoint) {
      attempt.host = endpoint->host;
      attempt.path = endpoint->prefix + percent_encoded(call.key, true);
      attempt.endpoint = std::move(endpoint);
    }
    S3Reply reply;
    const MaybeError failure = error_from([&] { try_once(call, attempt, reply); });
    if (!failure) return reply;
    if (corrections < kMostCorrections && (correct_clock(attempt, reply) || correct_region(attempt, reply, call.stop) ||
                                           follow_redirect(attempt, reply))) {
      ++corrections;
      continue;
    }
    // The reply to a HEAD with an expired token is a 400 that cannot name its cause.
    const bool blames_keys = failure->code() == ErrorCode::Denied || (call.method == "HEAD" && reply.status == 400);
    if (blames_keys && !std::exchange(has_renewed_keys, true) && credentials_->renew(attempt.keys, call.stop)) continue;
    const std::optional<Seconds> pause = retries.pause_after(*failure, reply);
    if (!pause) {
      if (failure->code() == ErrorCode::Unavailable && call.source) throw_if_bucket_is_missing(call, attempt);
      throw retries.final_error(*failure);
    }
    pause_unless_stopped(*pause, call.stop);
  }
}

// By the reply's time and not its cause, which a HEAD lacks.
bool S3Client::correct_clock(const Attempt& attempt, const S3Reply& reply) {
  const auto stores_time = reply.time_in("date");
  if ((reply.status != 400 && reply.status != 403) || !stores_time) return false;
  const auto offset = std::chrono::round<std::chrono::seconds>(*stores_time - std::chrono::system_clock::now());
  if (std::chrono::abs(offset - attempt.clock_offset) < kHarmlessSkew) return false;
  if (std::chrono::abs(offset - clock_offset_.exchange(offset)) >= kHarmlessSkew)
    log_(LogLevel::Warning, "the clock of {} is {} s from ours, so requests are signed with its time", attempt.host,
         offset.count());
  return true;
}

bool S3Client::correct_region(const Attempt& attempt, const S3Reply& reply, const std::atomic<bool>* stop) {
  std::string region(reply.header("x-amz-bucket-region"));
  if (region.empty()) region = reply.element("Region");
  const bool may_be_elsewhere = reply.status == 301 || reply.status == 307 || reply.status == 400;
  if (!may_be_elsewhere || region == attempt.endpoint->region || error_from([&] { require_region(region); }))
    return false;
  // All threads meet the refusal at once, and one of them asks the resolver.
  std::unique_lock moving(whereabouts_->moving, std::defer_lock);
  while (!moving.try_lock()) pause_unless_stopped(1ms, stop);
  if (whereabouts_->endpoint() != attempt.endpoint) return true;
  auto moved = std::make_shared<const S3Endpoint>(whereabouts_->resolver->endpoint_in(region, stop));
  log_(LogLevel::Info, "the bucket at {} is in the region {}", attempt.host, region);
  const std::lock_guard lock(whereabouts_->mutex);
  whereabouts_->latest = std::move(moved);
  return true;
}

// AWS sends one while the name of a new bucket spreads. It holds for one request, and never leads from https to http.
bool S3Client::follow_redirect(Attempt& attempt, const S3Reply& reply) {
  std::string_view location = reply.header("location");
  const std::string scheme = attempt.endpoint->scheme + "://";
  if (reply.status != 307 || !location.starts_with(scheme)) return false;
  location = location.substr(0, location.find('?')).substr(scheme.size());
  const size_t slash = location.find('/');
  const bool is_plain = std::ranges::all_of(location, [](char c) { return c > ' ' && c <= '~' && c != '#'; });
  if (!is_plain || slash == location.npos || location.find('@') < slash) return false;
  attempt.host = location.substr(0, slash);
  attempt.path = location.substr(slash);
  return true;
}

// A store may notice that only after it has asked for the body, and its hanging up can then destroy its reply.
void S3Client::throw_if_bucket_is_missing(const S3Call& upload, const Attempt& attempt) const {
  const S3Call probe{.method = "GET", .headers = {{"range", "bytes=0-0"}}, .stop = upload.stop};
  S3Reply reply;
  const MaybeError failure = error_from([&] { try_once(probe, attempt, reply); });
  if (failure && reply.element("Code") == "NoSuchBucket") throw Error(*failure);
}

void S3Client::try_once(const S3Call& call, const Attempt& attempt, S3Reply& reply) const {
  auto& http = StoragePool::threads_own<HttpClient>();
  const S3Endpoint& endpoint = *attempt.endpoint;
  const std::string query = canonical_query(call.query);
  SignedParts parts{call.method, attempt.path, query, call.headers, endpoint.region, endpoint.service};
  parts.headers["host"] = attempt.host;
  parts.headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD";
  if (const std::string& token = attempt.keys.session_token; !token.empty())
    parts.headers[endpoint.needs_session ? "x-amz-s3session-token" : "x-amz-security-token"] = token;

  bool has_enough = false;
  const auto sink = [&](std::string_view bytes) {
    const bool is_callers = call.sink && reply.is_success();
    has_enough = is_callers ? !call.sink(reply, bytes) : reply.text.append(bytes).size() > kMostReplyText;
    return !has_enough;
  };
  const HttpRequest request{
      .method = call.method,
      .url = fmt::format("{}://{}{}{}{}", endpoint.scheme, attempt.host, attempt.path, query.empty() ? "" : "?", query),
      .headers = sign(std::move(parts), attempt.keys, std::time(nullptr) + attempt.clock_offset.count()),
      .body = call.body,
      .source = call.source,
      .source_bytes = call.source_bytes,
      .sink = sink,
      .tls = {ca_bundle_},
      .may_use_proxy = true,
      .longest_stall = time_after(attempt.longest_stall, {}).time_since_epoch(),
      .stop = call.stop,
      .grace_after_stop = call.grace_after_stop};
  if (call.rewind) call.rewind();
  bool has_ended = false;
  const MaybeError broken = error_from([&] { has_ended = http.send(request, reply) || has_enough; });
  if (!has_ended) fail_if_stopped(call.stop);
  // A store that refuses an upload may hang up before it has all been sent.
  if (broken && reply.status < 300) {
    if (broken->code() != ErrorCode::PeerLost) throw Error(*broken);
    fail(ErrorCode::Unavailable, "the connection to {} failed: {}", attempt.host, broken->what());
  }
  if (!broken && !has_ended)
    fail(ErrorCode::Timeout, "{} was silent for {:.3g} s", attempt.host, attempt.longest_stall.count());
  if (reply.status == 404 && call.may_be_missing && reply.element("Code") != "NoSuchBucket") return;
  // A slow POST is answered with 200 first, and may still fail.
  if (!reply.is_success() || reply.text.find("<Error>") != std::string::npos) throw reply.refusal();
  if (call.verify) call.verify(reply);
}

}  // namespace tensorferry::detail
