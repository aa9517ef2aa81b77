# Another project, which check.sh copies out of the tree with the examples.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(tensorferry 0.1 REQUIRED)

add_executable(first_transfer first_transfer.cpp)
target_link_libraries(first_transfer PRIVATE tensorferry::tensorferry)

add_executable(nixl_transfer nixl_transfer.cpp)
target_link_libraries(nixl_transfer PRIVATE tensorferry::nixl)

# What a project does that looks for NIXL itself.
find_path(nixl_include nixl.h HINTS ${NIXL_ROOT}/include REQUIRED)
add_executable(nixl_root nixl_transfer.cpp)
target_include_directories(nixl_root PRIVATE ${nixl_include})
foreach(name nixl nixl_build serdes)
  find_library(${name}_library ${name} HINTS ${NIXL_ROOT}/lib64 REQUIRED)
  target_link_libraries(nixl_root PRIVATE ${${name}_library})
endforeach()
