# find_package(sgang) gives sgang::sgang, the C API, and for models of the engine sgang::model and
# sgang_add_model(NAME SOURCES...), which builds NAME.so.

if(NOT TARGET sgang::model)
  get_filename_component(sgang_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(sgang::model INTERFACE IMPORTED)
  set_target_properties(sgang::model PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${sgang_PREFIX}/include" INTERFACE_COMPILE_FEATURES cxx_std_20)
  add_library(sgang::sgang SHARED IMPORTED)
  set_target_properties(sgang::sgang PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${sgang_PREFIX}/include"
    IMPORTED_LOCATION "${sgang_PREFIX}/lib/libsgang.so.1" IMPORTED_SONAME libsgang.so.1)
endif()

function(sgang_add_model name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE sgang::model)
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
endfunction()
