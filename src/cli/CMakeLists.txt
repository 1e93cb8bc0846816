add_executable(quern bench.cc console.cc logits.cc main.cc output_file.cc progress_bar.cc)
target_link_libraries(quern PRIVATE quern_engine CLI11::CLI11 indicators::indicators nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")
