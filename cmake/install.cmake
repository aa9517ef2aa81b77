# Installs the libraries, into a prefix or a wheel. Every path in the result is relative, so it can be moved.
include(CMakePackageConfigHelpers)
set(minor_release ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(tensorferry tensorferry_nixl PROPERTIES SOVERSION ${minor_release})

if(SKBUILD)
  set(package_folder tensorferry/cmake)
  set(standins_folder tensorferry/libraries)
  set(links NAMELINK_SKIP)  # A wheel would hold a whole copy in place of each.
  set_target_properties(tensorferry_nixl PROPERTIES INSTALL_RPATH $ORIGIN)
  set_target_properties(nixl_capi nccl_ep PROPERTIES INSTALL_RPATH $ORIGIN/../..)
else()
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
  set(standins_folder ${CMAKE_INSTALL_LIBDIR}/tensorferry/libraries)
  set_target_properties(tensorferry tensorferry_nixl PROPERTIES VERSION ${PROJECT_VERSION})
  set_target_properties(nixl_capi nccl_ep PROPERTIES INSTALL_RPATH $ORIGIN/../../..)
  include(cmake/install_prefix.cmake)
endif()

install(TARGETS tensorferry tensorferry_nixl EXPORT tensorferry LIBRARY ${links})
install(TARGETS nixl_capi LIBRARY DESTINATION ${standins_folder}/nixl)
install(TARGETS nccl_ep LIBRARY DESTINATION ${standins_folder}/nccl_ep)
install(DIRECTORY include/tensorferry TYPE INCLUDE)
install(DIRECTORY compat/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tensorferry/nixl)
install(DIRECTORY compat/nccl_ep/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tensorferry/nccl_ep)

install(EXPORT tensorferry NAMESPACE tensorferry:: FILE tensorferry-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake DESTINATION ${package_folder})
