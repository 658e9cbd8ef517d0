add_executable(data-dump dump.cpp)
target_link_libraries(data-dump PRIVATE sgang_data sgang_pretrained)
target_compile_options(data-dump PRIVATE -O0)
