# NIXL's C++ interface, over the public API alone. The Python extension links the objects in, because a second shared
# object would have a second copy of the library's process-wide state.
file(GLOB compat_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(tensorferry_nixl_objects OBJECT ${compat_sources})
target_include_directories(tensorferry_nixl_objects PUBLIC include src PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(tensorferry_nixl_objects PRIVATE ${TENSORFERRY_WARNINGS})
compile_together(tensorferry_nixl_objects)

add_library(tensorferry_nixl SHARED)
add_library(tensorferry::nixl ALIAS tensorferry_nixl)
target_include_directories(tensorferry_nixl PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                                   $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/tensorferry/nixl>)
target_link_libraries(tensorferry_nixl PRIVATE tensorferry_nixl_objects tensorferry Threads::Threads)
target_compile_features(tensorferry_nixl PUBLIC cxx_std_17)
set_target_properties(tensorferry_nixl PROPERTIES EXPORT_NAME nixl LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
export_only(tensorferry_nixl _ZN9nixlAgent* _ZNK9nixlAgent*)

# NIXL's C interface. Programs load it by NIXL's own file name, so it lies alone in a folder for the loader's path.
file(GLOB capi_sources CONFIGURE_DEPENDS capi/*.cpp)
add_library(nixl_capi SHARED ${capi_sources})
target_include_directories(nixl_capi PRIVATE common)
target_link_libraries(nixl_capi PRIVATE tensorferry_nixl tensorferry)
target_compile_options(nixl_capi PRIVATE ${TENSORFERRY_WARNINGS})
target_link_options(nixl_capi PRIVATE LINKER:-z,nodelete)  # An agent's threads may outlive a dlclose().
set_target_properties(nixl_capi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libraries/nixl)
compile_together(nixl_capi)
export_only(nixl_capi nixl_capi_*)

# NCCL-EP's C interface, likewise. It finds NCCL and the CUDA driver at run time.
file(GLOB nccl_ep_sources CONFIGURE_DEPENDS nccl_ep/*.cpp)
add_library(nccl_ep SHARED ${nccl_ep_sources})
target_include_directories(nccl_ep PRIVATE common nccl_ep/include nccl_ep/without_nccl)
target_link_libraries(nccl_ep PRIVATE tensorferry Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(nccl_ep PRIVATE ${TENSORFERRY_WARNINGS})
target_link_options(nccl_ep PRIVATE LINKER:-z,nodelete)
# SOVERSION would make a link beside the file, and every file in that folder is loaded.
set_target_properties(nccl_ep PROPERTIES SUFFIX .so.0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libraries/nccl_ep)
compile_together(nccl_ep)
export_only(nccl_ep ncclEp*)
if(TENSORFERRY_HAS_CUDA)
  embed_kernel(nccl_ep ${CMAKE_CURRENT_SOURCE_DIR}/nccl_ep/touch_up.cu)
endif()
