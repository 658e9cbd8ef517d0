# Cross-compiles with Debian's g++-aarch64-linux-gnu. -DCMAKE_SYSROOT=DIR names a folder with the
# arm64 libraries, and qemu runs the programs.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
# qemu gives each thread its own start time in /proc/PID/stat, so UCX's keepalive on shared memory
# would take a rank that is another thread for a process that has been replaced.
set(CMAKE_CROSSCOMPILING_EMULATOR env UCX_KEEPALIVE_INTERVAL=inf qemu-aarch64-static -L "${CMAKE_SYSROOT}")

set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(ENV{PKG_CONFIG_SYSROOT_DIR} "${CMAKE_SYSROOT}")
set(ENV{PKG_CONFIG_LIBDIR} "${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu/pkgconfig:${CMAKE_SYSROOT}/usr/share/pkgconfig")
