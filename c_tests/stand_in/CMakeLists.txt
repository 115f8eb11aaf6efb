# Each scenario runs in a process of its own, with one of three files as the only libcuda.so.1 in reach.
foreach(driver whole lacking)
  add_library(${driver}_driver MODULE libcuda.c)
  set_target_properties(
    ${driver}_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                                LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_CURRENT_BINARY_DIR}/${driver}>")
endforeach()
target_compile_definitions(lacking_driver PRIVATE cuLibraryLoadData=renamed)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/empty/libcuda.so.1" "")

find_package(Threads REQUIRED)
add_executable(scenarios scenarios.c)
target_link_libraries(scenarios PRIVATE ferrostat::ferrostat Threads::Threads ${CMAKE_DL_LIBS})

function(add_scenarios driver)
  foreach(scenario IN LISTS ARGN)
    add_test(NAME stand_in_${scenario} COMMAND ${memcheck} $<TARGET_FILE:scenarios> ${scenario})
    set_tests_properties(
      stand_in_${scenario} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 ENVIRONMENT
                                      "LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/${driver};FERROSTAT_PORTABLE=0")
  endforeach()
endfunction()

add_scenarios(empty no_driver)
add_scenarios(lacking missing_symbol)
add_scenarios(
  whole
  old_driver
  no_gpu
  no_kernel
  slow_loading
  capture
  early_launches
  no_early_launches
  failing_calls
  failed_launch
  unknown_code
  portable_flag
  refused_cluster
  wrong_memory
  contexts
  preload)
