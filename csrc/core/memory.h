// Linux grants memory that it lacks, and kills the process that then writes to it. So a call's
// large CPU tensors are counted against what is free before they are allocated.
#pragma once

#include <cstdint>

namespace pointattn {

// Bytes that this process could yet fill, were every cache dropped.
int64_t free_host_bytes();

// Starts the count of this thread's next call.
void begin_host_budget();

// Adds to the count, and tells whether the call still fits.
bool fits_host_budget(double bytes);

}  // namespace pointattn
