# Programs on the real library. Their tests run in the release tree and under AddressSanitizer.
foreach(name drawn misuse)
  add_executable(capi-${name} ${name}.cpp)
  target_link_libraries(capi-${name} PRIVATE libsgang)
  target_include_directories(capi-${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  add_dependencies(unit-tests capi-${name})
endforeach()
