add_executable(bench-floor bench/floor.cpp)
target_link_libraries(bench-floor PRIVATE sgang_optimizer onednn)
