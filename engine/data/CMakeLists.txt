sgang_part(data . USES sgang_model sgang_config
  PRIVATE Threads::Threads ZLIB::ZLIB PkgConfig::deflate PkgConfig::icu PkgConfig::xxhash)
sgang_kernels(pixels.cpp)
