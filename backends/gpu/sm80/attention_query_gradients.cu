#include <bit>
#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/backend.hpp>
#include <retape/backends/gpu/sm80/attention_query_kernel.hpp>
#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu::sm80 {
namespace {

__global__ void convert_bias_gradient_kernel(const __grid_constant__ BiasGradient dbias, std::int64_t count) {
  for (std::int64_t i = grid_thread(); i < count; i += grid_threads()) dbias.convert(i);
}

template <class L>
void run(const BackwardParams& params) {
  context().kernel = L::kGeneral ? "attention-mma-general" : "attention-mma";
  BiasGradient dbias{params.gradients.dbias};
  std::int64_t count = 1;
  std::uint64_t terms = 1;
  for (int axis = 0; axis < dbias.sums.shape.rank(); ++axis) {
    count += (dbias.sums.shape[axis] - 1) * dbias.sums.strides[axis];
    if (dbias.sums.strides[axis] == 0) terms *= dbias.sums.shape[axis];
  }
  if (!params.gradients.deterministic || terms == 1) return launch_query_gradients<L>(params, dbias);

  const Buffer integers(current_device(), (count + 1) * sizeof(std::int64_t));
  primitives().fill({integers.data(), i64, {count + 1}, {1}}, 0);
  dbias.integers = integers.data<unsigned long long>();
  dbias.largest_bits = reinterpret_cast<unsigned*>(dbias.integers + count);
  dbias.term_bits = 62 - static_cast<int>(std::bit_width(terms));
  for (const auto pass : {BiasGradient::Pass::find_largest, BiasGradient::Pass::add_integers}) {
    dbias.pass = pass;
    launch_query_gradients<L>(params, dbias);
  }
  launch(convert_bias_gradient_kernel, {.grid = capped_blocks(count, 256)}, dbias, count);
}

void query_gradients(const BackwardParams& params) {
  dispatch_float(params.args.q.dtype, [&]<class T>(T) {
    dispatch_dim(params.args, [&](auto dim) {
      if constexpr (kHasFastKernels<T, dim>) {
        const std::int64_t tiles = params.args.q.shape.product(0, 2) * ceil_div(params.args.q.shape[2], 64);
        if (params.plain && key_splits(params.args, tiles) < 4)
          return run<Layout<T, dim, 2 / kPieces<T>, dim == 64 ? 64 : 32, false>>(params);
      }
      dispatch_general_layout<T, dim>(params.args.q, [&]<class L>(L) { run<L>(params); });
    });
  });
}

}  // namespace

BackwardParams backward_params(const AttentionArgs& args, const AttentionGradients& gradients,
                               std::optional<Buffer>& statistics) {
  const std::int64_t queries = args.q.shape.product(0, 3);
  statistics.emplace(current_device(), 2 * queries * sizeof(float));
  const bool aligned = is_aligned_throughout(args) && has_aligned_rows(gradients);
  return {args,
          gradients,
          {statistics->data<float>(), statistics->data<float>() + queries},
          aligned,
          aligned && has_plain_scores(args)};
}

void attention_backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  std::optional<Buffer> statistics;
  const BackwardParams params = backward_params(args, gradients, statistics);
  query_gradients(params);
  key_gradients(params);
}

}  // namespace retape::detail::gpu::sm80
