#pragma once

#include <cstdint>

// NVTX ranges in the domain "TensorFerry". They cost a few nanoseconds unless a profiler is attached.
namespace tensorferry::detail {

// It may end on another thread than it began on.
class TraceRange {
 public:
  TraceRange(const char* name, uint64_t bytes);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange() { end(); }

  void end();

 private:
  uint64_t id_ = 0;
};

// Of one call, so that a profiler can tie the kernels that it launches to it.
class TraceScope {
 public:
  explicit TraceScope(const char* name);
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope();
};

}  // namespace tensorferry::detail
