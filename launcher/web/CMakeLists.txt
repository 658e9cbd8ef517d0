file(GLOB assets CONFIGURE_DEPENDS assets/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${assets})
foreach(asset IN LISTS assets)
  file(READ "${asset}" content)
  cmake_path(GET asset FILENAME name)
  string(APPEND entries "{\"${name}\", R\"asset(${content})asset\"},\n")
endforeach()
file(CONFIGURE OUTPUT assets.cpp @ONLY CONTENT [[
#include "launcher/web/assets.h"
const std::map<std::string, std::string_view>& sgang::web::assets() {
  static const std::map<std::string, std::string_view> all{@entries@};
  return all;
}
]])

sgang_part(web . USES sgang_report PRIVATE ${httplib_target})
target_sources(sgang_web PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/assets.cpp")
# Nothing in it is hot, and this halves the time that it takes to compile.
target_compile_options(sgang_web PRIVATE -O1)

# main() comes from the library, so that the part is compiled as one file.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_executable(sgang-dashboard "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
target_link_libraries(sgang-dashboard PRIVATE sgang_web)
sgang_place(sgang-dashboard libexec/sgang main)
