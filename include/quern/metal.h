// Memory and queues for the operations on `metal` and `metal-emulator`.
#pragma once

#include <cstddef>
#include <memory>

#include "quern/device.h"

namespace quern::metal {

// Uncleared memory that the host and the GPU share, aligned to 16. Every view on the device lies inside one such
// allocation. It may be released while work that uses it is still queued.
std::shared_ptr<std::byte> allocate(Device device, size_t bytes);

// Returns when the operations that were queued on the stream are done, and the host may touch their memory. Throws if
// one of them failed.
void wait(Device device, Stream stream = {});

}  // namespace quern::metal
