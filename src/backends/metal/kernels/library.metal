// The kernels that know no format.
#include "backends/metal/kernels/elementwise.metal"
#include "backends/metal/kernels/experts.metal"
#include "backends/metal/kernels/many_queries.metal"
#include "backends/metal/kernels/one_query.metal"
#include "backends/metal/kernels/peaks.metal"
#include "backends/metal/kernels/rope.metal"
#include "backends/metal/kernels/rows.metal"
#include "backends/metal/kernels/top_k.metal"
