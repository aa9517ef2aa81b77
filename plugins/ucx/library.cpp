#include "library.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/error.h"

namespace tensorferry::detail::ucx {
namespace {

constexpr const char* kName = "libucp.so.0";
constexpr std::pair kOldestVersion{1U, 19U};

std::string file_holding(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

std::string folder_of(const std::string& file) { return file.substr(0, file.rfind('/') + 1); }

// A build from the system or from conda may have RDMA. The one from PyPI, which lies beside our package, has none.
std::vector<std::string> candidates(const std::string& wanted) {
  // Its parts name each other, so a second copy with the same names would be bound to the parts of the first.
  if (void* loaded = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD)) {
    return {folder_of(file_holding(dlsym(loaded, "ucs_status_string"))) + kName};
  }
  if (struct stat status{}; !wanted.empty()) {
    return {stat(wanted.c_str(), &status) == 0 && S_ISDIR(status.st_mode) ? wanted + "/" + kName : wanted};
  }
  std::vector<std::string> files{kName};
  if (const char* conda = std::getenv("CONDA_PREFIX")) files.push_back(fmt::format("{}/lib/{}", conda, kName));
  files.push_back(folder_of(file_holding(&kOldestVersion)) + "../libucx/lib/" + kName);
  return files;
}

// UCX takes over some signals as it is loaded, which belong to the application.
class KeepSignals {
 public:
  KeepSignals() {
    for (size_t i = 0; i < kTaken.size(); ++i) sigaction(kTaken.at(i), nullptr, &actions_.at(i));
  }
  ~KeepSignals() {
    for (size_t i = 0; i < kTaken.size(); ++i) sigaction(kTaken.at(i), &actions_.at(i), nullptr);
  }

 private:
  static constexpr std::array kTaken{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kTaken.size()> actions_{};
};

void* open_first_of(const std::vector<std::string>& files) {
  // A copy that a wheel has renamed may have made its symbols global. Binding deeply is kept for that case, since it
  // also passes over a preloaded allocator.
  const bool shadowed = dlsym(RTLD_DEFAULT, "ucm_set_event_handler") != nullptr;
  const KeepSignals signals;
  std::string reasons;
  for (const std::string& file : files) {
    if (void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | (shadowed ? RTLD_DEEPBIND : 0))) return handle;
    reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", dlerror());
  }
  fail(ErrorCode::NoPath, "UCX is not installed or does not load; see TENSORFERRY_UCX_LIBRARY ({})", reasons);
}

Library open_library(const std::string& wanted) {
  const bool ours_alone = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD) == nullptr;
  void* handle = open_first_of(candidates(wanted));
  const auto find = [handle](const char* name) {
    void* symbol = dlsym(handle, name);
    if (symbol == nullptr) fail(ErrorCode::NoPath, "the UCX that was found is too old, or is no UCX: it lacks {}", name);
    return symbol;
  };
  Library library;
#define TENSORFERRY_FIND(name) library.name = reinterpret_cast<decltype(library.name)>(find(#name));
  TENSORFERRY_UCX_CALLS(TENSORFERRY_FIND)
#undef TENSORFERRY_FIND

  std::pair<unsigned, unsigned> version;
  unsigned release = 0;
  library.ucp_get_version(&version.first, &version.second, &release);
  library.origin = fmt::format("UCX {}.{}.{} at {}", version.first, version.second, release, file_holding(find("ucp_get_version")));
  if (version < kOldestVersion) {
    fail(ErrorCode::NoPath, "{} is older than {}.{}; see TENSORFERRY_UCX_LIBRARY", library.origin, kOldestVersion.first, kOldestVersion.second);
  }
  // This cache hooks the allocators, and we name the type of each buffer ourselves.
  if (ours_alone && std::getenv("UCX_MEMTYPE_CACHE") == nullptr) {
    reinterpret_cast<ucs_status_t (*)(const char*, const char*)>(find("ucs_global_opts_set_value"))("MEMTYPE_CACHE", "n");
  }
  return library;
}

}  // namespace

void Library::check(ucs_status_t status, const char* action) const {
  if (status != UCS_OK) fail(ErrorCode::System, "UCX cannot {}: {}", action, ucs_status_string(status));
}

const Library& load_library(const std::string& wanted) {
  static std::mutex mutex;
  static const Library* library = nullptr;
  const std::lock_guard lock(mutex);
  if (library == nullptr) library = new Library(open_library(wanted));
  return *library;
}

}  // namespace tensorferry::detail::ucx
