#include "net/http.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>

#include <array>

namespace tensorferry::detail {
namespace {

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
  CALL(multi_remove_handle)

// Loaded late, since libcurl and all that it needs would slow down every import.
struct Curl {
#define TENSORFERRY_DECLARE(name) decltype(&curl_##name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORFERRY_CURL_CALLS(TENSORFERRY_DECLARE)
#undef TENSORFERRY_DECLARE
};

Curl load_curl() {
  void* library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  const auto find = [library](const char* name) {
    void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
    if (symbol == nullptr)
      fail(ErrorCode::System, "libcurl 7.66 or later is needed (libcurl4 on Debian): {}", dlerror());
    return symbol;
  };
  Curl calls;
#define TENSORFERRY_FIND(name) calls.name = reinterpret_cast<decltype(calls.name)>(find("curl_" #name));
  TENSORFERRY_CURL_CALLS(TENSORFERRY_FIND)
#undef TENSORFERRY_FIND
  if (calls.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) fail(ErrorCode::System, "libcurl does not start");
  return calls;
}

const Curl& curl() {
  static const Curl calls = load_curl();
  return calls;
}

struct Reception {
  const HttpClient::Sink& sink;
  bool declined = false;
  Outcome failure = {};
};

size_t receive(char* bytes, size_t /*one*/, size_t length, void* argument) {
  auto& reception = *static_cast<Reception*>(argument);
  reception.failure = attempt([&] { reception.declined = !reception.sink({bytes, length}); });
  return reception.failure || reception.declined ? 0 : length;
}

bool is_about_tls(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CERTPROBLEM || code == CURLE_SSL_CACERT_BADFILE;
}

}  // namespace

HttpClient::HttpClient(Tls tls) : tls_(std::move(tls)), transfers_(curl().multi_init()) {
  if (transfers_ == nullptr) fail(ErrorCode::System, "libcurl does not start");
}

HttpClient::~HttpClient() { curl().multi_cleanup(transfers_); }

bool HttpClient::post(const std::string& url, const std::string& body, Patience patience, const Sink& sink) {
  Reception reception{sink};
  std::array<char, CURL_ERROR_SIZE> cause{};
  const auto end_request = [this](CURL* handle) {
    curl().multi_remove_handle(transfers_, handle);
    curl().easy_cleanup(handle);
  };
  const std::unique_ptr<CURL, decltype(end_request)> request(curl().easy_init(), end_request);
  if (!request) fail(ErrorCode::System, "libcurl cannot make a request");
  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(request.get(), option, value); };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
  set(CURLOPT_POSTFIELDS, body.data());
  set(CURLOPT_WRITEFUNCTION, receive);
  set(CURLOPT_WRITEDATA, &reception);
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_PROXY, "");  // A proxy that is meant for the internet must not see the cluster's secrets.
  if (!tls_.authority.empty()) set(CURLOPT_CAINFO, tls_.authority.c_str());
  if (!tls_.certificate.empty()) set(CURLOPT_SSLCERT, tls_.certificate.c_str());
  if (!tls_.key.empty()) set(CURLOPT_SSLKEY, tls_.key.c_str());
  curl().multi_add_handle(transfers_, request.get());

  for (int running = 0; curl().multi_perform(transfers_, &running) == CURLM_OK && running > 0;) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(std::min<Clock::duration>(patience.until - Clock::now(), 10s));
    if (left <= 0ms) return false;
    curl_waitfd interrupt{patience.interrupt, CURL_WAIT_POLLIN, 0};
    curl().multi_poll(transfers_, &interrupt, patience.interrupt >= 0 ? 1 : 0, static_cast<int>(left.count()), nullptr);
    if (interrupt.revents != 0) return false;
  }
  if (reception.failure) throw Error(*reception.failure);
  if (reception.declined) return false;
  int more = 0;
  const CURLMsg* ended = curl().multi_info_read(transfers_, &more);
  const CURLcode result = ended != nullptr ? ended->data.result : CURLE_FAILED_INIT;
  if (result == CURLE_OK) return true;
  throw Error(is_about_tls(result) ? ErrorCode::Refused : ErrorCode::PeerLost,
              cause[0] != '\0' ? cause.data() : curl().easy_strerror(result));
}

}  // namespace tensorferry::detail
