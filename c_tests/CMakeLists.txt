# Part of the library's build with -DFERROSTAT_BUILD_TESTS=ON, or a project of its own against an installed copy.
cmake_minimum_required(VERSION 3.22)
project(ferrostat_c_tests LANGUAGES C CXX)
enable_testing()

if(NOT TARGET ferrostat::ferrostat)
  find_package(ferrostat CONFIG REQUIRED)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-g -Wall -Wextra -Werror $<$<COMPILE_LANGUAGE:C>:-pedantic>)
find_program(VALGRIND valgrind)
if(VALGRIND)
  # Worker threads last as long as the process, so their memory counts as possibly lost.
  set(memcheck ${VALGRIND} --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite
               --errors-for-leak-kinds=definite)
else()
  message(WARNING "valgrind is not installed, so the C tests run without it.")
endif()

foreach(name host bad_input)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE ferrostat::ferrostat m)
  add_test(NAME ${name} COMMAND ${name})

  # The same program as a user of the first release built it.
  add_executable(${name}_frozen ${name}.c)
  target_include_directories(${name}_frozen BEFORE PRIVATE frozen)
  target_link_libraries(${name}_frozen PRIVATE ferrostat::ferrostat m)
  add_test(NAME ${name}_frozen COMMAND ${name}_frozen)

  if(memcheck)
    add_test(NAME ${name}_valgrind COMMAND ${memcheck} $<TARGET_FILE:${name}>)
  endif()
endforeach()

add_executable(plain_cpp plain_cpp.cpp)
target_compile_options(plain_cpp PRIVATE -pedantic -Wshadow)
target_link_libraries(plain_cpp PRIVATE ferrostat::ferrostat)
add_test(NAME plain_cpp COMMAND ${memcheck} $<TARGET_FILE:plain_cpp>)

add_subdirectory(stand_in)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  find_package(Threads REQUIRED)
  add_executable(cuda_runtime cuda_runtime.cpp)
  target_link_libraries(cuda_runtime PRIVATE ferrostat::ferrostat CUDA::cudart_static Threads::Threads)
  add_test(NAME cuda_runtime COMMAND cuda_runtime)
  set_tests_properties(cuda_runtime PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
else()
  message(WARNING "There is no CUDA toolkit, so the cuda_runtime test is left out.")
endif()
