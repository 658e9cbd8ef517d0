sgang_part(base . USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
           PRIVATE PkgConfig::sodium utfcpp)
sgang_kernels(decoder.cpp)
