cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES C)

find_package(ferrostat 0.1 CONFIG REQUIRED)
add_executable(on_cpu main.c)
target_link_libraries(on_cpu PRIVATE ferrostat::ferrostat)

# Only this program's own cudaMalloc needs the toolkit.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(on_gpu main.c)
  target_compile_definitions(on_gpu PRIVATE ON_GPU)
  target_link_libraries(on_gpu PRIVATE ferrostat::ferrostat CUDA::cudart)
endif()
