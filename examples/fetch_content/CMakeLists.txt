cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES C)

include(FetchContent)
FetchContent_Declare(ferrostat GIT_REPOSITORY "${FERROSTAT_URL}" GIT_TAG "${FERROSTAT_COMMIT}")
FetchContent_MakeAvailable(ferrostat)
add_executable(on_cpu ../cmake/main.c)
target_link_libraries(on_cpu PRIVATE ferrostat::ferrostat)
