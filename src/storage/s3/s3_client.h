#pragma once

#include "storage/s3/s3_credentials.h"
#include "storage/s3/s3_reply.h"
#include "storage/s3/s3_signing.h"

namespace tensorferry::detail {

struct S3Call {
  std::string method;
  std::string key = {};
  S3Fields query = {};
  S3Fields headers = {};
  std::string body = {};
  HttpRequest::Source source = {};
  uint64_t source_bytes = 0;
  // Gets the body of a successful reply, and never that of an error.
  std::function<bool(const S3Reply&, std::string_view)> sink = {};
  // Before and after each try. The second throws ErrorCode::Unavailable or ErrorCode::Corrupted to ask for another.
  std::function<void()> rewind = {};
  std::function<void(const S3Reply&)> verify = {};
  bool may_be_missing = false;  // Makes a missing key or upload a reply, not an error.

  const std::atomic<bool>* stop = nullptr;
  Clock::duration grace_after_stop = {};  // For a request that is already on its way.
  TimePoint began_at = Clock::now();      // Of the transfer that it is part of, if any.
  std::optional<Seconds> timeout = {};    // Cuts the client's timeout short.
};

// What the user wants of a bucket's checksums, and what its store has shown of them.
struct ChecksumUse {
  const bool on_uploads;
  std::atomic<bool> on_downloads;  // Until the store refuses to be asked for them.
  std::atomic<bool> store_refuses_crc{false};
  std::atomic<bool> store_ignores_crc{false};
};

// Signs and sends the requests to one bucket, and tries again where a failure may pass. Thread-safe: each thread has
// its own connections.
class S3Client {
 public:
  S3Client(ResolvedBucket resolved, Seconds timeout, AwsCredentials::Defer defer, const Log& log);

  // On a thread of the storage pool. Errors name the store's cause, but not the key.
  S3Reply call(const S3Call& call);

  ChecksumUse checksums;

 private:
  // A refresh of the keys may outlast the client.
  struct Whereabouts {
    Whereabouts(std::unique_ptr<AwsResolver> bucket_resolver, S3Endpoint first);
    std::shared_ptr<const S3Endpoint> endpoint() const;

    const std::unique_ptr<AwsResolver> resolver;
    mutable std::mutex mutex;
    std::shared_ptr<const S3Endpoint> latest;
    std::mutex moving;
  };

  // What one try is made with.
  struct Attempt {
    std::shared_ptr<const S3Endpoint> endpoint = {};
    AwsKeys keys = {};
    std::chrono::seconds clock_offset = {};
    std::string host = {};  // These two differ from the endpoint's after a temporary redirect.
    std::string path = {};
    Seconds longest_stall = {};
  };

  void try_once(const S3Call& call, const Attempt& attempt, S3Reply& reply) const;
  void throw_if_bucket_is_missing(const S3Call& upload, const Attempt& attempt) const;
  // Each is true if it has mended the cause of a refusal.
  bool correct_clock(const Attempt& attempt, const S3Reply& reply);
  bool correct_region(const Attempt& attempt, const S3Reply& reply, const std::atomic<bool>* stop);
  static bool follow_redirect(Attempt& attempt, const S3Reply& reply);

  const Log log_;
  const std::shared_ptr<Whereabouts> whereabouts_;
  const std::shared_ptr<AwsCredentials> credentials_;
  const std::string ca_bundle_;
  const Seconds timeout_;
  const unsigned most_tries_;
  std::atomic<std::chrono::seconds> clock_offset_{0s};  // The store's time less ours.
};

}  // namespace tensorferry::detail
