#include "status.h"

#include "failure_log.h"
#include "tensorferry/error.h"

namespace tensorferry::nccl_ep {
namespace {

ncclResult_t status_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument:
    case ErrorCode::LimitExceeded:
      return ncclInvalidArgument;
    case ErrorCode::Stale:
    case ErrorCode::Busy:
    case ErrorCode::Released:
      return ncclInvalidUsage;
    case ErrorCode::Timeout:
    case ErrorCode::PeerLost:
      return ncclRemoteError;
    case ErrorCode::Gpu:
      return ncclUnhandledCudaError;
    default:
      return ncclSystemError;
  }
}

}  // namespace

void refuse(const std::string& cause) { throw Failure(ncclInvalidArgument, cause); }

void refuse_usage(const std::string& cause) { throw Failure(ncclInvalidUsage, cause); }

ncclResult_t report(const char* function, const std::exception& failure) noexcept {
  compat::log_failure(function, failure);
  if (const auto* own = dynamic_cast<const Failure*>(&failure)) return own->status;
  const auto* error = dynamic_cast<const Error*>(&failure);
  return error != nullptr ? status_for(error->code()) : ncclSystemError;
}

}  // namespace tensorferry::nccl_ep
