# What is installed. Every file finds the others by a relative path, so the prefix can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ferrostat")
set(installed_kernel_dir "${CMAKE_INSTALL_DATADIR}/ferrostat/kernels")

install(PROGRAMS "${library}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(kernel_dir)
  install(DIRECTORY "${kernel_dir}/" DESTINATION "${installed_kernel_dir}" FILES_MATCHING PATTERN "*.fatbin"
          PATTERN images EXCLUDE PATTERN params EXCLUDE)
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  # A wheel cannot hold a symbolic link, and the loader does not look inside Python packages.
  set(pc_link "-l:${FERROSTAT_SONAME} -Wl,-rpath,\${libdir}")
else()
  set(pc_link -lferrostat)
  file(CREATE_LINK ${FERROSTAT_SONAME} "${PROJECT_BINARY_DIR}/lib/libferrostat.so" SYMBOLIC)
  install(FILES "${PROJECT_BINARY_DIR}/lib/libferrostat.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  install(FILES LICENSE-APACHE LICENSE-MIT LICENSE-THIRD-PARTY DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/ferrostat")
endif()

configure_package_config_file(
  cmake/ferrostatConfig.cmake.in package/ferrostatConfig.cmake
  INSTALL_DESTINATION "${config_dir}"
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR installed_kernel_dir)
# The ABI only grows, so every later release serves a caller of an earlier one.
write_basic_package_version_file(package/ferrostatConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/ferrostatConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/ferrostatConfigVersion.cmake" DESTINATION "${config_dir}")

file(RELATIVE_PATH pc_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(RELATIVE_PATH pc_data "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_DATADIR}")
configure_file(cmake/ferrostat.pc.in package/ferrostat.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/ferrostat.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
