#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace tensorferry::detail {

// A blocking client that keeps its connections, for one thread at a time. It loads libcurl when the first is made.
class HttpClient {
 public:
  // PEM files; empty ones are not used.
  struct Tls {
    std::string authority;
    std::string certificate;
    std::string key;
  };

  struct Patience {
    TimePoint until;
    int interrupt = -1;  // A descriptor that ends the wait by becoming readable.
  };

  // Takes the next bytes of the reply's body. False ends the request.
  using Sink = std::function<bool(std::string_view)>;

  explicit HttpClient(Tls tls);
  ~HttpClient();

  // False if patience or the sink ended it. Throws ErrorCode::PeerLost for a failure that may pass, such as a refused
  // connection, and ErrorCode::Refused for one of TLS.
  bool post(const std::string& url, const std::string& body, Patience patience, const Sink& sink);

 private:
  Tls tls_;
  void* transfers_;
};

}  // namespace tensorferry::detail
