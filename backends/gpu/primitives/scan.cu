#include <retape/backends/gpu/elements.hpp>
#include <retape/backends/gpu/primitives/primitives.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kThreads = 256;

/// Each line is cut among `lanes` threads, which total their own pieces and then start from the totals before them.
template <class Value>
__global__ void __launch_bounds__(kThreads)
    scan(Elements out, Elements in, std::int64_t lines, std::int64_t n, std::int64_t inner, bool reverse, int lanes) {
  __shared__ Value totals[kThreads];
  await_previous_kernel();
  const int per_block = kThreads / lanes, lane = threadIdx.x / per_block;
  const std::int64_t piece = ceil_div(n, lanes), begin = lane * piece, step = reverse ? -inner : inner;
  for (std::int64_t base = std::int64_t{blockIdx.x} * per_block; base < lines;
       base += std::int64_t{gridDim.x} * per_block) {
    const std::int64_t line = base + threadIdx.x % per_block;
    const std::int64_t end = line < lines ? std::min(begin + piece, n) : begin;
    const std::int64_t first = (line / inner * n + (reverse ? n - 1 : 0)) * inner + line % inner;
    Value sum = 0;
    for (std::int64_t i = begin; i < end && lane + 1 < lanes; ++i)
      sum = binary<BinaryOp::add>(sum, in.load<Value>(first + i * step));
    totals[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (int i = 0; i < lane; ++i) sum = binary<BinaryOp::add>(sum, totals[i * per_block + threadIdx.x % per_block]);
    for (std::int64_t i = begin; i < end; ++i) {
      sum = binary<BinaryOp::add>(sum, in.load<Value>(first + i * step));
      out.store(first + i * step, sum);
    }
    __syncthreads();
  }
}

}  // namespace

void GpuPrimitives::cumsum(const View& out, const View& in, bool reverse) {
  const std::int64_t n = in.shape[1], inner = in.shape[2], lines = in.shape[0] * inner;
  int lanes = 1;
  while (lanes < kThreads && lanes * 16 < n && lanes * lines < std::int64_t{1024} * properties().multiprocessors)
    lanes *= 2;
  // A running sum in f32 would drift over a long line.
  launch(is_floating(in.dtype) ? scan<double> : scan<std::int64_t>,
         {.grid = capped_blocks(lines * lanes, kThreads), .block = kThreads, .early = true}, elements(out),
         elements(in), lines, n, inner, reverse, lanes);
}

}  // namespace retape::detail::gpu
