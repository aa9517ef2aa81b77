#pragma once

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

namespace tensorferry::detail {

#define TENSORFERRY_CURL_CALLS(CALL) \
  CALL(easy_cleanup)                 \
  CALL(easy_init)                    \
  CALL(easy_setopt)                  \
  CALL(easy_strerror)                \
  CALL(global_init)                  \
  CALL(multi_add_handle)             \
  CALL(multi_cleanup)                \
  CALL(multi_info_read)              \
  CALL(multi_init)                   \
  CALL(multi_perform)                \
  CALL(multi_poll)                   \
  CALL(multi_remove_handle)          \
  CALL(slist_append)                 \
  CALL(slist_free_all)

// Loaded late, since libcurl and all that it needs would slow down every import.
struct Curl {
#define TENSORFERRY_DECLARE(name) decltype(&curl_##name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORFERRY_CURL_CALLS(TENSORFERRY_DECLARE)
#undef TENSORFERRY_DECLARE
};

// Throws if it does not load.
const Curl& curl();

}  // namespace tensorferry::detail
