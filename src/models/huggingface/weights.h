#pragma once

#include "gguf/model_file.h"
#include "models/huggingface/config.h"
#include "models/huggingface/safetensors.h"

namespace quern {

// Renames and rearranges the tensors as GGUF has them, and quantizes the matrices to Q8_0. Vectors, position embeddings
// and matrices whose rows aren't whole blocks keep their float type. The result doesn't refer to `tensors`.
ModelFile convert_weights(const SafeTensors& tensors, const SourceConfig& config);

}  // namespace quern
