# Compiler settings, and the functions that declare a part of sgang.

# Each part is compiled as one file: it takes a third of the time, and is how the tests build it.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each part as one file")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0 CACHE STRING "The most sources in such a file; 0 for all")

# -O2 builds faster, and the few hot loops ask for more through sgang_kernels().
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
if(SGANG_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()
if(SGANG_SANITIZE)
  add_compile_options(-fsanitize=${SGANG_SANITIZE} -fno-sanitize-recover=all)
  # The same checks as calls, in place of inline code, compile a quarter faster.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_compile_definitions(SGANG_SANITIZED _GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SGANG_SANITIZE})
endif()

# sgang_part(NAME DIRECTORY [USES targets...] [PRIVATE targets...])
#
# Makes the library sgang_NAME from the sources in DIRECTORY. Its include path holds a link to that
# directory alone, so including a header of a part that is not named in USES fails to compile.
function(sgang_part name directory)
  cmake_parse_arguments(PARSE_ARGV 2 part "" "" "USES;PRIVATE")
  cmake_path(ABSOLUTE_PATH directory NORMALIZE)
  string(REGEX REPLACE "/$" "" directory "${directory}")
  file(GLOB sources CONFIGURE_DEPENDS "${directory}/*.cpp")
  add_library(sgang_${name} STATIC ${sources})

  file(RELATIVE_PATH relative "${PROJECT_SOURCE_DIR}" "${directory}")
  set(root "${PROJECT_BINARY_DIR}/parts/${name}")
  cmake_path(GET relative PARENT_PATH parent)
  file(MAKE_DIRECTORY "${root}/${parent}")
  file(CREATE_LINK "${directory}" "${root}/${relative}" SYMBOLIC)
  target_include_directories(sgang_${name} PUBLIC "${root}")
  target_link_libraries(sgang_${name} PUBLIC ${part_USES} PRIVATE ${part_PRIVATE})
endfunction()

# sgang_pure_part(NAME DIRECTORY [USES targets...] LINKS targets... HEADERS files...)
#
# A part that does no I/O and reads no clock. Of the parts in LINKS it can include only the headers
# that are named, and tests/simulation/test_core.py fails if it calls the system all the same.
function(sgang_pure_part name directory)
  cmake_parse_arguments(PARSE_ARGV 2 pure "" "" "USES;LINKS;HEADERS")
  sgang_part(${name} ${directory} USES sgang::fmt ${pure_USES})
  foreach(target IN LISTS pure_LINKS)
    target_link_libraries(sgang_${name} INTERFACE $<LINK_ONLY:${target}>)
  endforeach()
  foreach(header IN LISTS pure_HEADERS)
    set(link "${PROJECT_BINARY_DIR}/parts/${name}/${header}")
    cmake_path(GET link PARENT_PATH parent)
    file(MAKE_DIRECTORY "${parent}")
    file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${header}" "${link}" SYMBOLIC)
  endforeach()
endfunction()

# sgang_optional_part(NAME DIRECTORY HEADERS_FOUND ...) builds the part's absent.cpp alone, in place
# of the rest, where its library's headers are missing.
function(sgang_optional_part name directory found)
  sgang_part(${name} ${directory} ${ARGN})
  get_target_property(sources sgang_${name} SOURCES)
  if(found)
    list(FILTER sources EXCLUDE REGEX "/absent.cpp$")
  else()
    list(FILTER sources INCLUDE REGEX "/absent.cpp$")
  endif()
  set_target_properties(sgang_${name} PROPERTIES SOURCES "${sources}")
endfunction()

# Marks sources that hold vector loops. Fused multiply-add stays off so that replicas on processors
# with and without it make the same update, bit for bit.
function(sgang_kernels)
  set_source_files_properties(${ARGN} PROPERTIES
    COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=off;-fopenmp-simd"
    SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

add_custom_target(programs)

# The build tree has the layout of an installation, so programs find each other the same way in both.
function(sgang_place target directory component)
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${directory}"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${directory}")
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    # So that a library from a module is found when that module is not loaded.
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  add_dependencies(programs ${target})
  install(TARGETS ${target} DESTINATION "${directory}" COMPONENT ${component})
endfunction()
