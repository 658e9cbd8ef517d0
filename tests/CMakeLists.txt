# Code with threads has a program of its own, so that only it is built for ThreadSanitizer.
function(sgang_unit_tests name directory)
  file(GLOB sources CONFIGURE_DEPENDS "${directory}/*.cpp")
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE Catch2::Catch2WithMain ${ARGN})
  # Catch2's macros are slow to optimize, and the code under test is in libraries.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  add_dependencies(unit-tests ${name})
endfunction()

# Each file of tests that use sgang as a user does is one test here. `./dev test` makes the
# environment that pytest runs in.
function(sgang_python_tests pattern)
  file(GLOB suites CONFIGURE_DEPENDS "${pattern}")
  list(FILTER suites EXCLUDE REGEX "/tests/(frameworks|gpu|packages|vm)/")
  foreach(suite IN LISTS suites)
    string(REGEX REPLACE ".*/([^/]+)/test_([^/]+)\\.py" "\\1-\\2" name "${suite}")
    add_test(NAME ${name} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
             COMMAND "${PROJECT_SOURCE_DIR}/build/venv/bin/pytest" "${suite}"
                     "--basetemp=${CMAKE_CURRENT_BINARY_DIR}/${name}")
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT "SGANG_BUILD=${PROJECT_BINARY_DIR}")
  endforeach()
endfunction()

add_custom_target(unit-tests)
add_subdirectory(comm)
sgang_unit_tests(unit-threaded unit/threaded sgang_jobfile sgang_train sgang_zoo sgang_onednn sgang_ucx sgang_nccl comm-suite sgang_supervisor)
if(TARGET nccl-double)
  # It is found as the real library is, by its name on the search path.
  add_dependencies(unit-threaded nccl-double)
  set_tests_properties(unit-threaded PROPERTIES
    ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/comm")
else()
  set_source_files_properties(unit/threaded/nccl_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
if(NOT SGANG_SANITIZE STREQUAL "thread")
  add_subdirectory(gpu)
  sgang_unit_tests(unit-plain unit sgang_jobfile sgang_report sgang_rank
    sgang_supervisor sgang_train training-checks ZLIB::ZLIB PkgConfig::xxhash)
  target_compile_definitions(unit-plain PRIVATE SGANG_UNIT_TESTS="${CMAKE_CURRENT_SOURCE_DIR}/unit")
  add_subdirectory(capi)
  add_subdirectory(simulation)
endif()
if(SGANG_SANITIZE)
  # UCX and the sanitizers would both intercept mmap. Ranks that are threads would share oneDNN's
  # cache, whose locking ThreadSanitizer cannot see.
  get_directory_property(tests TESTS)
  set_tests_properties(${tests} PROPERTIES ENVIRONMENT
    "UCX_MEM_EVENTS=n;UCX_HANDLE_ERRORS=none;DNNL_PRIMITIVE_CACHE_CAPACITY=0")
  if(TARGET capi-drawn)
    sgang_python_tests("capi/test_*.py")
  endif()
  return()
endif()

set_source_files_properties(unit/roster_test.cpp PROPERTIES COMPILE_OPTIONS -O1
  SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(data)
add_subdirectory(nfs)
add_executable(bench-floor bench/floor.cpp)
target_link_libraries(bench-floor PRIVATE sgang_optimizer sgang_onednn)
add_executable(bench-pmix bench/pmix_fence.cpp)
target_link_libraries(bench-pmix PRIVATE PkgConfig::pmix)
if(with_mpi)
  pkg_check_modules(mpi REQUIRED IMPORTED_TARGET ompi-c)
  add_executable(bench-mpi bench/mpi_allreduce.cpp)
  target_link_libraries(bench-mpi PRIVATE PkgConfig::mpi)
  # Here for the compiler's and the linter's warnings. A test builds it as its job file does.
  add_executable(mpi-template ../job-templates/mpi_sum.cpp)
  target_compile_definitions(mpi-template PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(mpi-template PRIVATE PkgConfig::mpi)
endif()
add_library(no-lookups MODULE cluster/no_lookups.cpp)
add_library(nvml-double MODULE cluster/nvml_double.cpp)
set_target_properties(nvml-double PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY nvml)

sgang_python_tests("*/test_*.py")
# The longest start first.
set_tests_properties(cluster-requeue cluster-recovery cluster-collectives cluster-site rescue-faults
  pytorch-loops PROPERTIES COST 100)
