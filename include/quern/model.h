#pragma once

#include <memory>
#include <string>

#include "quern/progress.h"
#include "quern/tokenizer.h"

namespace quern {

struct ModelFile;

// A model that is opened and checked, but not yet on a device. Copies share their weights.
class Model {
 public:
  // `source` is a GGUF file, a Hugging Face folder of safetensors, a hub name such as "openai-community/gpt2", or
  // "hf:owner/repo[:QUANT]" for a GGUF file on the hub.
  explicit Model(const std::string& source, const DownloadProgress& progress = {});
  explicit Model(ModelFile file);

  [[nodiscard]] int vocabulary() const;
  [[nodiscard]] int trained_context() const;
  // Builds the tokenizer, so keep the result. A model whose tokenizer is unsupported still runs on token ids.
  [[nodiscard]] Tokenizer tokenizer() const;

 private:
  friend class Session;
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace quern
