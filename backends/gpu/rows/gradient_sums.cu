// The last step for a gradient that was summed in f32: rounding it to its dtype, and adding it to the existing gradient
// when accumulating.

#include <bit>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/launch.hpp>

namespace retape::detail::gpu {
namespace {

constexpr int kBlock = 256;
constexpr int kLoads = 8;  // loads that a thread has in flight together

struct SumTarget {
  const float* partials;
  void* out;
  DType dtype;
  bool accumulate;

  template <class Action>
  __device__ __forceinline__ void visit(std::int64_t column, const Action& action) const {
    if (dtype == f32) action(static_cast<float*>(out) + column);
    else if (dtype == f16) action(static_cast<Half*>(out) + column);
    else action(static_cast<BFloat16*>(out) + column);
  }
};

template <class T>
__device__ __forceinline__ void deposit(T* out, float value, bool accumulate) {
  *out = from_float<T>(accumulate ? to_float(*out) + value : value);
}

/// Sums `groups` rows of partial sums into the target that blockIdx.y picks. Each quad of four columns gets `lanes`
/// threads, which divide the rows among them, so a block covers 4 * kBlock / lanes columns.
__global__ void column_sums_kernel(SumTarget first, SumTarget second, std::int64_t width, std::int64_t stride,
                                   int groups, int lanes) {
  __shared__ Pack<float> table[kBlock];
  const SumTarget target = blockIdx.y == 0 ? first : second;
  const int quads = kBlock / lanes, thread = static_cast<int>(threadIdx.x);
  const std::int64_t start = std::int64_t{blockIdx.x} * quads * 4, column = start + thread % quads * 4;
  await_previous_kernel();

  const bool finishes = thread < quads * 4 && start + thread < width;
  float total = 0;
  if (finishes && target.accumulate) target.visit(start + thread, [&](const auto* old) { total = to_float(*old); });
  Floats<4> sums{};
#pragma unroll 1
  for (int batch = thread / quads; batch < groups && column < width; batch += kLoads * lanes) {
    Pack<float> partials[kLoads]{};
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      if (const int group = batch + k * lanes; group < groups)
        partials[k] = load_pack<4>(target.partials + group * stride + column);
    }
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) sums[i % 4] += partials[i / 4].words[i % 4];
  }
  table[thread] = Pack<float>::from(sums);
  __syncthreads();
  if (!finishes) return;
#pragma unroll 8
  for (int lane = 0; lane < lanes; ++lane) total += table[lane * quads + thread / 4].words[thread % 4];
  target.visit(start + thread, [&](auto* out) { deposit(out, total, false); });
}

/// Scales the first `packs` packs with vector accesses, and the remaining elements one by one.
template <class T, class In>
__global__ void scale_kernel(T* out, const In* values, const float* factor, std::int64_t packs, std::int64_t count,
                             bool accumulate) {
  constexpr int kSize = kPackSize<T>;
  await_previous_kernel();
  const float scale = *factor;
  if (scale == 1 && static_cast<const void*>(out) == values) return;
  for (std::int64_t pack = grid_thread(); pack < packs; pack += grid_threads()) {
    const Floats<kSize> terms = load_floats<kSize>(values + pack * kSize);
    Floats<kSize> sums = accumulate ? load_floats<kSize>(out + pack * kSize) : Floats<kSize>{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] += terms[i] * scale;
    store_floats(out + pack * kSize, sums);
  }
  for (std::int64_t i = packs * kSize + grid_thread(); i < count; i += grid_threads())
    deposit(out + i, to_float(values[i]) * scale, accumulate);
}

template <class T, class In>
void launch_scale(const GradientSink& out, const View& values, const View& factor) {
  const std::int64_t count = values.shape.numel();
  const std::int64_t packs = is_aligned(out.view.data) && is_aligned(values.data) ? count / kPackSize<T> : 0;
  launch(scale_kernel<T, In>, {.grid = capped_blocks(count, kBlock * kPackSize<T>), .block = kBlock, .early = true},
         out.view.as<T>(), values.as<In>(), factor.as<float>(), packs, count, out.accumulate);
}

}  // namespace

ColumnSums::ColumnSums(const std::array<GradientSink, 2>& sinks, std::int64_t width, std::int64_t groups)
    : sinks_(sinks), width_(width), stride_(round_up(width, 4)), groups_(groups) {
  for (int sink = 0; sink < 2; ++sink) {
    if (sinks[sink].view) partials_[sink].emplace(current_device(), groups * stride_ * sizeof(float));
  }
}

PartialSums ColumnSums::partials(int sink) const {
  const std::optional<Buffer>& buffer = partials_[sink];
  return {buffer ? buffer->data<float>() : nullptr, stride_};
}

void ColumnSums::finish() const {
  std::array<SumTarget, 2> targets{};
  int wanted = 0;
  for (int sink = 0; sink < 2; ++sink) {
    const auto& [view, accumulate] = sinks_[sink];
    if (view) targets[wanted++] = {partials(sink).data, view.data, view.dtype, accumulate};
  }
  const auto lanes =
      static_cast<int>(std::bit_ceil<std::uint64_t>(std::clamp<std::int64_t>(ceil_div(groups_, kLoads), 4, 64)));
  launch(column_sums_kernel, {.grid = {ceil_div(width_, 4 * kBlock / lanes), wanted}, .block = kBlock, .early = true},
         targets[0], targets[1], width_, stride_, static_cast<int>(groups_), lanes);
}

void GpuRowKernels::scale(const GradientSink& out, const View& values, const View& factor) {
  dispatch_float(out.view.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (values.dtype == f32) launch_scale<T, float>(out, values, factor);
    else launch_scale<T, T>(out, values, factor);
  });
}

}  // namespace retape::detail::gpu
