#include "paths/s3/bucket.h"

namespace tensorferry::detail {

Outcome s3_objection() {
  return Error(ErrorCode::NoPath, "this build of TensorFerry has no S3 support, which needs libcurl and nlohmann-json");
}

std::shared_ptr<StoredBucket> open_s3_bucket(const std::string& /*name*/, const BucketOptions& /*options*/,
                                             Seconds /*timeout*/, const std::atomic<bool>& /*closing*/,
                                             const std::function<StoragePool&()>& /*pool*/) {
  throw Error(*s3_objection());
}

std::shared_ptr<StorageJob> make_s3_job(const Services& /*services*/, JobRef /*job*/, StorageReport& /*report*/) {
  throw Error(*s3_objection());
}

}  // namespace tensorferry::detail
