# What the binaries link against, and what they export.

# Hidden visibility is not enough: the standard library's templates and the static libraries would still be exported,
# and another copy in the process could take their place.
function(export_only target)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${ARGN}; local: *; };\n")
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

set(TENSORFERRY_FMT fmt::fmt)
set(TENSORFERRY_CRYPTO OpenSSL::Crypto)
if(NOT TENSORFERRY_SELF_CONTAINED)
  return()
endif()

# An archive may be missing, may not be position-independent, or may need further libraries, so each is tried.
include(CheckCXXSourceCompiles)
function(check_links_in result library name debian_package source)
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_REQUIRED_INCLUDES ${OPENSSL_INCLUDE_DIR})
  set(CMAKE_REQUIRED_FLAGS -fPIC)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared LINKER:--no-undefined)
  set(CMAKE_REQUIRED_LIBRARIES ${library} Threads::Threads ${CMAKE_DL_LIBS})
  if(library)
    check_cxx_source_compiles("${source}" ${result})
  endif()
  if(${result})
    message(STATUS "TensorFerry: linking ${name} in")
  else()
    message(WARNING "TensorFerry: ${name} cannot be linked in, so this build needs the system's wherever it runs. "
                    "On Debian or Ubuntu its archive is in ${debian_package}.")
    unset(${result} CACHE)  # So that the next run looks again.
  endif()
endfunction()

set(TENSORFERRY_FMT fmt::fmt-header-only)

get_filename_component(crypto_folder ${OPENSSL_CRYPTO_LIBRARY} DIRECTORY)
find_library(TENSORFERRY_CRYPTO_ARCHIVE libcrypto.a PATHS ${crypto_folder} NO_DEFAULT_PATH)
check_links_in(TENSORFERRY_STATIC_CRYPTO ${TENSORFERRY_CRYPTO_ARCHIVE} libcrypto libssl-dev [[
  #include <openssl/evp.h>
  int main() { return EVP_Digest("", 0, nullptr, nullptr, EVP_sha256(), nullptr); }]])
if(TENSORFERRY_STATIC_CRYPTO)
  add_library(tensorferry_crypto STATIC IMPORTED)
  set_target_properties(tensorferry_crypto PROPERTIES IMPORTED_LOCATION ${TENSORFERRY_CRYPTO_ARCHIVE}
                                                      INTERFACE_INCLUDE_DIRECTORIES ${OPENSSL_INCLUDE_DIR})
  set(TENSORFERRY_CRYPTO tensorferry_crypto)
  set(TENSORFERRY_CRYPTO_SOURCES ${PROJECT_SOURCE_DIR}/cmake/private_openssl.cpp)
endif()

# libgcc_s stays shared: the process must have one unwinder, and every system has it.
check_links_in(TENSORFERRY_STATIC_RUNTIME -static-libstdc++ libstdc++ g++ [[
  #include <string>
  int main(int, char** arguments) { return std::stoi(arguments[0]); }]])
if(TENSORFERRY_STATIC_RUNTIME)
  add_link_options(-static-libstdc++ LINKER:--gc-sections)
endif()
