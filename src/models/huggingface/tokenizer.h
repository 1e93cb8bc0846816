#pragma once

#include "gguf/metadata.h"
#include "models/huggingface/repository.h"

namespace quern {

// Sets GGUF's tokenizer keys from tokenizer.json and its companions, padding the tokens to `vocabulary`.
// Throws if the tokenizer is of a kind that those keys can't describe.
void add_tokenizer(Repository& repository, int64_t vocabulary, Metadata& metadata);

}  // namespace quern
