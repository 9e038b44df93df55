# `cmake --install` makes the engine available to find_package(firstfault), as firstfault::engine.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/firstfault)
set_target_properties(firstfault_engine PROPERTIES EXPORT_NAME engine)
install(TARGETS firstfault_engine EXPORT firstfault INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/firstfault TYPE INCLUDE)
install(EXPORT firstfault NAMESPACE firstfault:: FILE firstfault-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(firstfault-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/firstfault-config.cmake ${PROJECT_BINARY_DIR}/firstfault-config-version.cmake
  DESTINATION ${package_folder})
