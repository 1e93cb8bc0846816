quern_test(text SOURCES chat_test.cc tokenizer_test.cc USES quern_text)
target_compile_definitions(text_test PRIVATE QUERN_VOCAB_FOLDER="${PROJECT_SOURCE_DIR}/../shared/vocab")
