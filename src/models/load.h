// From what the user names to a plan.
#pragma once

#include <string>

#include "backends/plan.h"
#include "gguf/model_file.h"
#include "quern/progress.h"

namespace quern {

// `source` is a GGUF file, a Hugging Face folder of safetensors, a hub name such as "openai-community/gpt2", or
// "hf:owner/repo[:QUANT]" for a GGUF file on the hub. Safetensors matrices are quantized to Q8_0.
ModelFile open_model(const std::string& source, const DownloadProgress& progress = {});

// The same metadata, without downloading or converting weights: enough for a tokenizer.
Metadata open_metadata(const std::string& source, const DownloadProgress& progress = {});

struct PlannedModel {
  Plan plan;  // shares the file's storage, so it may outlive the ModelFile
  int trained_context = 0;
};

// Throws if the architecture is unsupported, a shape is wrong, or the file holds anything that the plan would ignore.
PlannedModel build_plan(const ModelFile& file);

}  // namespace quern
