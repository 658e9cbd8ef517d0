sgang_part(base . USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
