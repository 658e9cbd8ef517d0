sgang_part(data . USES sgang_model sgang_config
  PRIVATE Threads::Threads sgang::CSV PkgConfig::icu PkgConfig::isal PkgConfig::xxhash)
sgang_kernels(pixels.cpp)
