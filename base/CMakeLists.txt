sgang_part(base . USES sgang::fmt nlohmann_json::nlohmann_json Threads::Threads
           PRIVATE PkgConfig::sodium sgang::utfcpp)
sgang_kernels(decoder.cpp)
