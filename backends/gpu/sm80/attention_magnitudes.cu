#include <retape/backends/gpu/sm80/attention_common.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

constexpr int kThreads = 512;

/// The grid is (sequence and KV head, part, tensor).
__global__ void __launch_bounds__(kThreads)
    magnitudes_kernel(const __grid_constant__ AttentionArgs args, const __grid_constant__ View dout, bool aligned,
                      Magnitudes* magnitudes) {
  await_previous_kernel();
  const auto kv_heads = static_cast<int>(args.k.shape[1]);
  const Sequence s = args.visibility.sequence(blockIdx.x / kv_heads);
  const bool of_keys = blockIdx.z == 1 || blockIdx.z == 2;
  const View& x = blockIdx.z == 0 ? args.q : blockIdx.z == 1 ? args.k : blockIdx.z == 2 ? args.v : dout;
  const int heads = of_keys ? 1 : group_size(args);
  const auto rows = static_cast<int>(x ? (of_keys ? s.keys : s.queries) : 0);
  const auto columns = static_cast<int>(args.q.shape[3]);

  float largest = 0;
  const auto take = [&](float value) { largest = fabsf(value) < INFINITY ? fmaxf(largest, fabsf(value)) : largest; };
  constexpr int kRowThreads = 16;
  constexpr int kPassRows = kThreads / kRowThreads;
  for (int head = 0; head < heads; ++head) {
    const auto row_at =
        rows_from<float>(x, s.batch, blockIdx.x % kv_heads * heads + head, of_keys ? s.first_key : s.first_query);
    const int first_row = blockIdx.y * kPassRows + threadIdx.x / kRowThreads;
    const int width = aligned ? 4 : 1;
    for (int column = threadIdx.x % kRowThreads * width; column < columns; column += kRowThreads * width) {
      if (aligned) {
#pragma unroll 4
        for (int row = first_row; row < rows; row += Magnitudes::kParts * kPassRows)
          for (const float value : load_floats<4>(row_at(row) + column)) take(value);
      } else {
        for (int row = first_row; row < rows; row += Magnitudes::kParts * kPassRows) take(row_at(row)[column]);
      }
    }
  }
  largest = block_reduce(largest, Max{}, 0.0F);
  if (threadIdx.x == 0) reinterpret_cast<float*>(&magnitudes[blockIdx.x].parts[blockIdx.y])[blockIdx.z] = largest;
}

}  // namespace

MeasuredMagnitudes::MeasuredMagnitudes(const AttentionArgs& args, const View& dout) {
  if (args.q.dtype != f32) return;
  const std::int64_t count = args.visibility.sequences() * args.k.shape[1];
  buffer_.emplace(current_device(), count * sizeof(Magnitudes));
  launch(magnitudes_kernel, {.grid = {count, Magnitudes::kParts, 4}, .block = kThreads, .early = true}, args, dout,
         is_aligned_throughout(args) && (!dout || has_aligned_rows(dout)), buffer_->data<Magnitudes>());
}

}  // namespace retape::detail::gpu::sm80
