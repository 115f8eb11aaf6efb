# Builds the library with cargo, and holds the install rules for both `cmake --install` and the wheel.
cmake_minimum_required(VERSION 3.22...4.1)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(
  ferrostat
  VERSION ${version}
  DESCRIPTION "Batchnorm, top-k and median at the speed of memory"
  LANGUAGES C)

option(FERROSTAT_BUILD_TESTS "Build c_tests, for CTest" OFF)
set(FERROSTAT_SONAME libferrostat.so.1)

include(cmake/Cargo.cmake)
include(cmake/Install.cmake)

if(FERROSTAT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(c_tests)
endif()
