quern_library(models
  SOURCES architecture.cc build_plan.cc hyperparameters.cc load.cc
          huggingface/config.cc huggingface/download.cc huggingface/gguf_choice.cc huggingface/http.cc
          huggingface/hub.cc huggingface/json.cc huggingface/layout.cc huggingface/repository.cc
          huggingface/safetensors.cc huggingface/tokenizer.cc huggingface/weights.cc
  USES quern_gguf CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json Threads::Threads)
