// The launches behind the stand-alone operations.
#pragma once

#include "backends/attention_operations.h"
#include "backends/cuda/launch.h"

namespace quern::cuda {

void store_in_cache(const Launch& launch, const StoreKvCall& call);
// Either takes any call. They differ in which they are quick for.
void attend_with_few_queries(const Launch& launch, const AttentionCall& call);
void attend_with_many_queries(const Launch& launch, const AttentionCall& call);

}  // namespace quern::cuda
