#pragma once

// Named, nested ranges of the calling thread's time, for a vendor's profiler such as Nsight Systems. They do nothing in
// a build without NVTX.

namespace retape::detail {

void open_trace_range(const char* name);
void close_trace_range() noexcept;

}  // namespace retape::detail
