if(TENSORFERRY_SANITIZE MATCHES fuzzer)
  add_executable(tensorferry_fuzz fuzz/main.cpp fuzz/targets.cpp)
  target_link_libraries(tensorferry_fuzz PRIVATE tensorferry_objects -fsanitize=fuzzer)
  return()
endif()

require_package(GTest libgtest-dev)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp fuzz/targets.cpp)
if(NOT TENSORFERRY_HAS_CUDA)
  list(FILTER test_sources EXCLUDE REGEX "vram_test")
endif()
add_executable(tensorferry_tests ${test_sources})
target_link_libraries(tensorferry_tests PRIVATE tensorferry_objects GTest::gtest_main)
target_compile_options(tensorferry_tests PRIVATE ${TENSORFERRY_WARNINGS})
compile_together(tensorferry_tests)
add_dependencies(tensorferry_tests tensorferry_plugins)
set_target_properties(tensorferry_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})  # Beside the plugins.
# That one test needs an object store, so tests/python/test_storage_s3_faults.py runs it.
add_test(NAME cpp COMMAND tensorferry_tests --gtest_filter=-Storage.ObjectsSurviveThreadsAndEarlyEnds)

file(GLOB compat_tests CONFIGURE_DEPENDS compat/*.cpp)
if(NOT TENSORFERRY_HAS_CUDA)
  list(FILTER compat_tests EXCLUDE REGEX "vram_test")
endif()
if(NOT curl_include OR NOT json_include)
  list(FILTER compat_tests EXCLUDE REGEX "object_test")
endif()
add_executable(nixl_tests ${compat_tests})
target_link_libraries(nixl_tests PRIVATE tensorferry::nixl GTest::gtest_main)
target_compile_options(nixl_tests PRIVATE ${TENSORFERRY_WARNINGS})
compile_together(nixl_tests)
add_test(NAME nixl COMMAND nixl_tests)

# Each sanitizer's build runs one set of examples: today's, or the released ones against an installation.
if(NOT TENSORFERRY_SANITIZE MATCHES address)
  set(examples first_transfer first_exchange nixl_transfer)
  foreach(example ${examples})
    add_executable(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.cpp)
    target_link_libraries(${example} PRIVATE tensorferry::tensorferry tensorferry::nixl)
    add_test(NAME ${example} COMMAND ${example})
  endforeach()
endif()
if(NOT TENSORFERRY_SANITIZE MATCHES thread)
  set(installed installed)
  add_test(NAME installed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/consumer/check.sh ${PROJECT_BINARY_DIR} ${CMAKE_COMMAND}
                                  ${CMAKE_CXX_COMPILER} ${CMAKE_INSTALL_LIBDIR} ${TENSORFERRY_SANITIZE})
endif()

# GCC 12's ASan sometimes misjudges where a loaded library's thread-local storage lies, and its leak check then crashes.
set(environment TENSORFERRY_BIND=127.0.0.1 TENSORFERRY_UCX_LIBRARY=${TENSORFERRY_UCX_FOR_TESTS}
                ASAN_OPTIONS=intercept_tls_get_addr=0
                "LSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/lsan.supp'"
                "TSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp'")
if(TENSORFERRY_STRICT_SKIPS)
  set_tests_properties(cpp nixl PROPERTIES FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
else()
  list(APPEND environment GTEST_BRIEF=1)  # Brief output does not name a skipped test.
endif()
set_tests_properties(cpp nixl ${installed} ${examples} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")

if(TENSORFERRY_HAS_CUDA)
  add_library(fake_cuda SHARED fake_cuda/access.cpp fake_cuda/addresses.cpp fake_cuda/execution.cpp fake_cuda/kernels.cpp
                               fake_cuda/memory.cpp fake_cuda/simt.cpp)
  target_include_directories(fake_cuda SYSTEM PUBLIC ${TENSORFERRY_CUDA_INCLUDE})
  target_include_directories(fake_cuda PRIVATE fake_cuda ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/compat ${PROJECT_SOURCE_DIR}/compat/include)
  set_source_files_properties(fake_cuda/kernels.cpp PROPERTIES
    COMPILE_OPTIONS "-O1;-fno-sanitize=all;-fno-strict-aliasing;-Wno-unknown-pragmas")
  target_link_libraries(fake_cuda PRIVATE fmt::fmt Threads::Threads)
  target_compile_options(fake_cuda PRIVATE ${TENSORFERRY_WARNINGS})
  set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda)
  # In a folder of its own, since UCX loads its CUDA module wherever it finds NVML, and that needs a real driver.
  add_library(fake_nvml SHARED fake_cuda/nvml.cpp)
  target_compile_options(fake_nvml PRIVATE ${TENSORFERRY_WARNINGS})
  set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1 CXX_VISIBILITY_PRESET default
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda/nvml)
  add_dependencies(fake_cuda fake_nvml)
  add_library(fake_cufile SHARED fake_cuda/cufile.cpp)
  add_library(fake_profiler MODULE fake_cuda/profiler.cpp)
  set_target_properties(fake_cufile PROPERTIES OUTPUT_NAME cufile SOVERSION 0)
  foreach(fake fake_cufile fake_profiler)
    target_link_libraries(${fake} PRIVATE fake_cuda)
    target_compile_options(${fake} PRIVATE ${TENSORFERRY_WARNINGS})
    set_target_properties(${fake} PROPERTIES CXX_VISIBILITY_PRESET default EXCLUDE_FROM_ALL ON
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda)
  endforeach()
  # Only for clang-tidy. scripts/gpu_check.sh builds the plugin that runs.
  add_library(copy_engine_nic OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/copy_engine_nic.cpp)
  target_include_directories(copy_engine_nic PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(copy_engine_nic PRIVATE fake_cuda fmt::fmt-header-only)
  target_compile_options(copy_engine_nic PRIVATE ${TENSORFERRY_WARNINGS})
  target_link_libraries(tensorferry_tests PRIVATE fake_cuda)
  target_link_libraries(nixl_tests PRIVATE fake_cuda)
endif()

if(TARGET tensorferry_ucx)
  file(GLOB fake_ucx_sources CONFIGURE_DEPENDS fake_ucx/*.cpp)
  add_library(fake_ucx SHARED EXCLUDE_FROM_ALL ${fake_ucx_sources})
  target_include_directories(fake_ucx SYSTEM PRIVATE $<TARGET_PROPERTY:tensorferry_ucx,INCLUDE_DIRECTORIES>)
  target_link_libraries(fake_ucx PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(fake_ucx PRIVATE ${TENSORFERRY_WARNINGS})
  set_target_properties(fake_ucx PROPERTIES OUTPUT_NAME ucp SOVERSION 0 CXX_VISIBILITY_PRESET default
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_ucx)
  compile_together(fake_ucx)
  export_only(fake_ucx ucp_* ucs_*)
  # It is linked to no library, because it uses the one that the Python package has loaded.
  add_library(device_link_calls MODULE EXCLUDE_FROM_ALL python/device_link_calls.cpp)
  target_include_directories(device_link_calls PRIVATE $<TARGET_PROPERTY:tensorferry,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(device_link_calls PRIVATE ${TENSORFERRY_WARNINGS})
  set_target_properties(device_link_calls PROPERTIES CXX_VISIBILITY_PRESET default
                                                     LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_ucx)
  add_dependencies(fake_ucx device_link_calls)
endif()

if(TARGET fake_ucx AND TARGET tensorferry_libfabric)
  file(GLOB fake_libfabric_sources CONFIGURE_DEPENDS fake_libfabric/*.cpp)
  add_library(fake_libfabric SHARED EXCLUDE_FROM_ALL ${fake_libfabric_sources} fake_ucx/fabric.cpp)
  target_include_directories(fake_libfabric SYSTEM PRIVATE $<TARGET_PROPERTY:fake_ucx,INCLUDE_DIRECTORIES>
                                                           $<TARGET_PROPERTY:tensorferry_libfabric,INCLUDE_DIRECTORIES>)
  target_link_libraries(fake_libfabric PRIVATE fake_ucx)
  target_compile_options(fake_libfabric PRIVATE ${TENSORFERRY_WARNINGS})
  set_target_properties(fake_libfabric PROPERTIES OUTPUT_NAME fabric SOVERSION 1 CXX_VISIBILITY_PRESET default
                                                  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_ucx)
  compile_together(fake_libfabric)
  export_only(fake_libfabric fi_*)
endif()
