# Defines ferrostat::ferrostat as what cargo builds. Sets `library`, and `kernel_dir` unless the build is
# for the CPU only.

# Each of build.rs's settings is a CMake variable, or else the environment's, or else the default.
function(ferrostat_setting result name default)
  if(NOT "${${name}}" STREQUAL "")
    set(${result} "${${name}}" PARENT_SCOPE)
  elseif(NOT "$ENV{${name}}" STREQUAL "")
    set(${result} "$ENV{${name}}" PARENT_SCOPE)
  else()
    set(${result} "${default}" PARENT_SCOPE)
  endif()
endfunction()

find_program(FERROSTAT_CARGO cargo PATHS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT FERROSTAT_CARGO)
  message(FATAL_ERROR "ferrostat is built with cargo, which is not on PATH. Install Rust, or use a built wheel.")
endif()

set(default_nvcc "${CMAKE_CUDA_COMPILER}")
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  # pyproject.toml asks for NVIDIA's wheels. Without them, build.rs looks in CUDA_HOME and on PATH.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file(''))"
    OUTPUT_VARIABLE packages
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS "${packages}/nvidia/cu13/bin/nvcc")
    set(default_nvcc "${packages}/nvidia/cu13/bin/nvcc")
  endif()
endif()

ferrostat_setting(nvcc CUDACXX "${default_nvcc}")
ferrostat_setting(archs FERROSTAT_CUDA_ARCHS "")
ferrostat_setting(target_dir CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo")
ferrostat_setting(kernel_dir FERROSTAT_KERNEL_DIR "${PROJECT_BINARY_DIR}/kernels")
string(REPLACE ";" "," archs "${archs}")
cmake_path(ABSOLUTE_PATH target_dir BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
cmake_path(ABSOLUTE_PATH kernel_dir BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
set(library "${PROJECT_BINARY_DIR}/lib/${FERROSTAT_SONAME}")

# It runs on every build, since only cargo knows what is out of date.
add_custom_target(
  ferrostat_cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env "CUDACXX=${nvcc}" "FERROSTAT_CUDA_ARCHS=${archs}"
          "FERROSTAT_KERNEL_DIR=${kernel_dir}" "${CMAKE_COMMAND}" "-Dcargo=${FERROSTAT_CARGO}"
          "-Dtarget_dir=${target_dir}" "-Dlibrary=${library}" -P "${CMAKE_CURRENT_LIST_DIR}/RunCargo.cmake"
  BYPRODUCTS "${library}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Building ${FERROSTAT_SONAME} with cargo"
  USES_TERMINAL VERBATIM)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
if(archs STREQUAL "none")
  set(kernel_dir "")
endif()

add_library(ferrostat::ferrostat SHARED IMPORTED GLOBAL)
add_dependencies(ferrostat::ferrostat ferrostat_cargo)
set_target_properties(
  ferrostat::ferrostat
  PROPERTIES IMPORTED_LOCATION "${library}"
             IMPORTED_SONAME ${FERROSTAT_SONAME}
             INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include"
             FERROSTAT_KERNEL_DIR "${kernel_dir}")
