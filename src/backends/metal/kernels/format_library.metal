// The kernels of one format. This is compiled for each, with QUERN_BLOCK defined as its name.
#include "backends/metal/kernels/threads.metal"
#include "formats/formats.h"

// These come after the formats, since their entry points name one.
#include "backends/metal/kernels/blocks.metal"
#include "backends/metal/kernels/pack.metal"
#include "backends/metal/kernels/products.metal"
