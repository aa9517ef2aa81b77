#pragma once

namespace tensorferry::detail {

#ifdef __x86_64__
template <class Loop, class... Arguments>
__attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma"))) void run_with_avx512(Arguments... arguments) {
  Loop::run(arguments...);
}

template <class Loop, class... Arguments>
__attribute__((target("avx2,fma"))) void run_with_avx2(Arguments... arguments) {
  Loop::run(arguments...);
}
#endif

// Calls Loop::run(), which must be always_inline, compiled for the widest vectors that this CPU has.
template <class Loop, class... Arguments>
void run_vectorised(Arguments... arguments) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") != 0 && __builtin_cpu_supports("avx512vl") != 0) {
    return run_with_avx512<Loop>(arguments...);
  }
  if (__builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0) {
    return run_with_avx2<Loop>(arguments...);
  }
#endif
  Loop::run(arguments...);
}

}  // namespace tensorferry::detail
