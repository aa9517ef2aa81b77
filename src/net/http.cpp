#include "net/http.h"

#include <unistd.h>

#include <array>
#include <memory>

#include "base/fork.h"
#include "base/interruption.h"
#include "base/text.h"
#include "net/curl.h"

namespace tensorferry::detail {
namespace {

constexpr long kHttpBufferBytes = 256 << 10;
constexpr size_t kMostReplyHeaders = 256;

// With these two a forked child closes libcurl's connections, as it does a UniqueFd.
curl_socket_t open_http_socket(void* /*unused*/, curlsocktype /*purpose*/, curl_sockaddr* address) {
  const ForkDelay delay;
  const int fd = socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
  close_in_children(fd, true);
  return fd;
}

int close_http_socket(void* /*unused*/, curl_socket_t fd) {
  const ForkDelay delay;
  close_in_children(fd, false);
  return close(fd);
}

// One request while libcurl works on it.
class HttpExchange {
 public:
  HttpExchange(CURLM* transfers, const HttpRequest& request, HttpReply& reply)
      : transfers_(transfers),
        request_(request),
        reply_(reply),
        unsent_(request.body),
        handle_(curl().easy_init(), curl().easy_cleanup) {
    if (!handle_) fail(ErrorCode::System, "libcurl cannot make a request");
    set_up();
    require_memory(curl().multi_add_handle(transfers_, handle_.get()) == CURLM_OK);
  }
  HttpExchange(const HttpExchange&) = delete;
  HttpExchange& operator=(const HttpExchange&) = delete;

  ~HttpExchange() { curl().multi_remove_handle(transfers_, handle_.get()); }

  bool run() {
    for (int running = 0; curl().multi_perform(transfers_, &running) == CURLM_OK && running > 0;) {
      if (!wait()) return false;
    }
    if (failure_) throw Error(*failure_);
    if (declined_) return false;
    int more = 0;
    const CURLMsg* ended = curl().multi_info_read(transfers_, &more);
    const CURLcode code = ended != nullptr ? ended->data.result : CURLE_FAILED_INIT;
    if (code == CURLE_OK) return true;
    require_memory(code != CURLE_OUT_OF_MEMORY);
    const bool is_about_tls =
        code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CERTPROBLEM || code == CURLE_SSL_CACERT_BADFILE;
    throw Error(is_about_tls ? ErrorCode::Refused : ErrorCode::PeerLost,
                cause_[0] != '\0' ? cause_.data() : curl().easy_strerror(code));
  }

 private:
  // Going on without an option would send another request, such as a GET for a DELETE.
  static void require_memory(bool had_enough) {
    if (!had_enough) fail(ErrorCode::System, "libcurl is out of memory");
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    require_memory(curl().easy_setopt(handle_.get(), option, value) != CURLE_OUT_OF_MEMORY);
  }

  void add_header(const char* line) {
    curl_slist* first = curl().slist_append(headers_.get(), line);
    require_memory(first != nullptr);
    if (!headers_) headers_.reset(first);
  }

  void set_up() {
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    set(CURLOPT_NOBODY, request_.method == "HEAD" ? 1L : 0L);
    if (request_.method == "PUT" || request_.method == "POST") {
      set(CURLOPT_UPLOAD, 1L);
      set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request_.source ? request_.source_bytes : unsent_.size()));
      // Asking first costs a round trip, and saves sending much to a server that will refuse it.
      if (request_.source_bytes < kHttpBufferBytes) add_header("Expect:");
    }
    if (request_.source_bytes > kHttpBufferBytes) set(CURLOPT_UPLOAD_BUFFERSIZE, kHttpBufferBytes);
    if (request_.method == "GET") set(CURLOPT_BUFFERSIZE, kHttpBufferBytes);
    for (const std::string& header : request_.headers) add_header(header.c_str());
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_READFUNCTION, give_body);
    set(CURLOPT_SEEKFUNCTION, rewind_body);
    set(CURLOPT_HEADERFUNCTION, take_header);
    set(CURLOPT_WRITEFUNCTION, take_body);
    for (const CURLoption data : {CURLOPT_READDATA, CURLOPT_SEEKDATA, CURLOPT_HEADERDATA, CURLOPT_WRITEDATA})
      set(data, this);
    set(CURLOPT_OPENSOCKETFUNCTION, open_http_socket);
    set(CURLOPT_CLOSESOCKETFUNCTION, close_http_socket);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_ERRORBUFFER, cause_.data());
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_NOSIGNAL, 1L);
    if (!request_.may_use_proxy) set(CURLOPT_PROXY, "");
    const TlsFiles& tls = request_.tls;
    if (!tls.authority.empty()) {
      set(CURLOPT_CAINFO, tls.authority.c_str());
      set(CURLOPT_CAPATH, nullptr);
    }
    if (!tls.certificate.empty()) set(CURLOPT_SSLCERT, tls.certificate.c_str());
    if (!tls.key.empty()) set(CURLOPT_SSLKEY, tls.key.c_str());
  }

  bool wait() {
    const TimePoint now = Clock::now();
    if (std::exchange(has_moved_, false)) moved_at_ = now;
    const Clock::duration longest_nap = request_.stop != nullptr || can_be_interrupted() ? 10ms : 10s;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        std::min({request_.until - now, request_.longest_stall - (now - moved_at_), longest_nap}));
    if (!stopped_at_ && request_.stop != nullptr && *request_.stop) stopped_at_ = now;
    const bool stops = stopped_at_ && now - *stopped_at_ >= request_.grace_after_stop;
    if (left <= 0ms || stops || is_interrupted()) return false;
    curl_waitfd interrupt{request_.interrupt, CURL_WAIT_POLLIN, 0};
    curl().multi_poll(transfers_, &interrupt, interrupt.fd >= 0 ? 1 : 0, static_cast<int>(left.count()), nullptr);
    return interrupt.revents == 0;
  }

  // No exception may pass through libcurl.
  template <class Action>
  static size_t call_back(void* argument, size_t on_failure, Action action) {
    auto& self = *static_cast<HttpExchange*>(argument);
    size_t result = on_failure;
    self.has_moved_ = true;
    if (MaybeError failure = error_from([&] { result = action(self); })) self.failure_ = std::move(failure);
    return result;
  }

  static size_t give_body(char* buffer, size_t /*one*/, size_t room, void* argument) {
    return call_back(argument, CURL_READFUNC_ABORT, [&](HttpExchange& self) {
      if (self.request_.source) return self.request_.source(buffer, room);
      const size_t length = self.unsent_.copy(buffer, room);
      self.unsent_.remove_prefix(length);
      return length;
    });
  }

  // libcurl starts again when a connection that it kept turns out to be closed.
  static int rewind_body(void* argument, curl_off_t offset, int /*origin*/) {
    auto& self = *static_cast<HttpExchange*>(argument);
    if (self.request_.source) return CURL_SEEKFUNC_FAIL;
    self.unsent_ = self.request_.body.substr(std::min<size_t>(offset, self.request_.body.size()));
    return CURL_SEEKFUNC_OK;
  }

  static size_t take_header(char* bytes, size_t /*one*/, size_t length, void* argument) {
    return call_back(argument, 0, [line = std::string_view(bytes, length)](HttpExchange& self) {
      HttpReply& reply = self.reply_;
      if (line.starts_with("HTTP/")) {
        reply = {};
        parse_number(line.substr(line.find(' ') + 1, 3), reply.status);
      } else if (const size_t colon = line.find(':'); colon != line.npos && reply.headers.size() < kMostReplyHeaders) {
        reply.headers[lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
      }
      return line.size();
    });
  }

  static size_t take_body(char* bytes, size_t /*one*/, size_t length, void* argument) {
    return call_back(argument, 0, [&](HttpExchange& self) {
      self.declined_ = self.request_.sink && !self.request_.sink({bytes, length});
      return self.declined_ ? 0 : length;
    });
  }

  CURLM* transfers_;
  const HttpRequest& request_;
  HttpReply& reply_;
  std::string_view unsent_;
  std::unique_ptr<curl_slist, decltype(Curl::slist_free_all)> headers_{nullptr, curl().slist_free_all};
  std::array<char, CURL_ERROR_SIZE> cause_{};
  std::unique_ptr<CURL, decltype(Curl::easy_cleanup)> handle_;
  bool has_moved_ = true;
  TimePoint moved_at_;
  std::optional<TimePoint> stopped_at_;
  bool declined_ = false;
  MaybeError failure_;
};

}  // namespace

HttpClient::HttpClient() : transfers_(curl().multi_init()) {
  if (transfers_ == nullptr) fail(ErrorCode::System, "libcurl does not start");
}

HttpClient::~HttpClient() {
  // In a child the numbers of its sockets may have been given to others.
  if (forks_ == fork_count()) curl().multi_cleanup(transfers_);
}

bool HttpClient::send(const HttpRequest& request, HttpReply& reply) {
  return HttpExchange(transfers_, request, reply).run();
}

}  // namespace tensorferry::detail
