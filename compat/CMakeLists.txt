# NIXL's C++ interface. It links the shared library, so it can use nothing but the public API.
file(GLOB compat_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(tensorferry_nixl SHARED ${compat_sources})
add_library(tensorferry::nixl ALIAS tensorferry_nixl)
target_include_directories(tensorferry_nixl PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                                   $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/tensorferry/nixl>)
target_link_libraries(tensorferry_nixl PRIVATE tensorferry Threads::Threads)
target_compile_features(tensorferry_nixl PUBLIC cxx_std_17)
target_compile_options(tensorferry_nixl PRIVATE ${TENSORFERRY_WARNINGS})
set_target_properties(tensorferry_nixl PROPERTIES EXPORT_NAME nixl LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
compile_together(tensorferry_nixl)
export_only(tensorferry_nixl _ZN9nixlAgent* _ZNK9nixlAgent*)
