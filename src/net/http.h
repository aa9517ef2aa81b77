#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/fork.h"

namespace tensorferry::detail {

// PEM files; empty ones are not used.
struct TlsFiles {
  std::string authority = {};
  std::string certificate = {};
  std::string key = {};
};

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  // By their names in lower case.

  std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

struct HttpRequest {
  // Fills the buffer with the next bytes of the body, and says how many.
  using Source = std::function<size_t(char*, size_t)>;
  // Takes the next bytes of the reply's body. False ends the request.
  using Sink = std::function<bool(std::string_view)>;

  std::string method;
  std::string url;
  std::vector<std::string> headers = {};  // Each as "name: value".
  // Of a PUT or a POST: the text, or so many bytes from the source.
  std::string_view body = {};
  Source source = {};
  uint64_t source_bytes = 0;
  Sink sink = {};
  TlsFiles tls = {};
  // A proxy that is meant for the internet must not see the cluster's secrets.
  bool may_use_proxy = false;

  // Each of these ends the wait.
  TimePoint until = TimePoint::max();
  Clock::duration longest_stall = Clock::duration::max();
  int interrupt = -1;  // A descriptor, by becoming readable.
  const std::atomic<bool>* stop = nullptr;
  Clock::duration grace_after_stop = {};  // How long the wait goes on once `stop` is set.
};

// A blocking client that keeps its connections, for one thread at a time. It loads libcurl when the first is made.
class HttpClient {
 public:
  HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  // False if the wait or the sink ended it. `reply` is filled before the sink is called. Throws ErrorCode::PeerLost for
  // a failure that may pass, such as a refused connection, and ErrorCode::Refused for one of TLS.
  bool send(const HttpRequest& request, HttpReply& reply);

 private:
  void* transfers_;
  const uint32_t forks_ = fork_count();
};

}  // namespace tensorferry::detail
