// The kernels of one format. This is compiled for each, with QUERN_BLOCK defined as its name.
#include "formats/formats.h"

// Their entry points name it.
#include "backends/metal/kernels/blocks.metal"
#include "backends/metal/kernels/pack.metal"
#include "backends/metal/kernels/products.metal"
