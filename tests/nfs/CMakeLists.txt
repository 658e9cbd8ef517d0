pkg_check_modules(fuse3 IMPORTED_TARGET fuse3)
pkg_check_modules(libnfs IMPORTED_TARGET libnfs<6)
# The product builds without these two. The NFS tests then skip, and say why.
if(fuse3_FOUND AND libnfs_FOUND)
  add_executable(nfs-mount client.cpp nfs_mount.cpp)
  target_link_libraries(nfs-mount PRIVATE PkgConfig::fuse3 PkgConfig::libnfs Threads::Threads)
endif()

add_library(call-spy MODULE call_spy.cpp)
target_compile_options(call-spy PRIVATE -fno-builtin -U_FORTIFY_SOURCE)
target_link_libraries(call-spy PRIVATE ${CMAKE_DL_LIBS})
