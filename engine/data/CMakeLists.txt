sgang_part(data . USES sgang_model sgang_config PRIVATE ZLIB::ZLIB PkgConfig::deflate PkgConfig::xxhash)
sgang_kernels(pixels.cpp)
