add_executable(quern
  main.cc bench.cc bench_operations.cc inspect.cc logits.cc perplexity.cc run.cc selftest.cc tokenize.cc
  console.cc conversation.cc interrupt.cc line_editor.cc output_file.cc progress_bar.cc read_text.cc)
target_link_libraries(quern PRIVATE
  quern_benchmark quern_engine $<LINK_LIBRARY:WHOLE_ARCHIVE,quern_selftest>
  CLI11::CLI11 indicators::indicators libedit nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")
