#pragma once

#include <string>

#include "base/descriptor.h"

namespace tensorferry::detail {

// A directory of Unix sockets, which reach across network namespaces as abstract ones do not.
class SocketDirectory {
 public:
  explicit SocketDirectory(const std::string& path);

  // Also clears away the sockets of agents that were killed.
  UniqueFd listen(const std::string& name) const;
  void remove(const std::string& name) const;

  UniqueFd connect(const std::string& name) const;

 private:
  // Through the descriptor, since a socket's address holds only 107 characters.
  std::string path_of(const std::string& file) const;

  std::string shown_path_;
  UniqueFd directory_;
};

}  // namespace tensorferry::detail
