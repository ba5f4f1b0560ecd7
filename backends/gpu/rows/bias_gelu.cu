#include <retape/backends/gpu/fast_math.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/launch.hpp>

namespace retape::detail::gpu {
namespace {

/// Its inputs are x, and for backward dy.
template <class T, bool kBackward>
struct BiasGelu : RowKernel<T, 2, kBackward ? 2 : 1> {
  static constexpr int kBlocks = kBackward ? 1 : 2;
  static constexpr bool kKeepsColumns = true;
  using Math = std::conditional_t<sizeof(T) == 2, NarrowMath, FastMath>;
  ColumnVector bias;
  bool tanh;
  PartialSums dbias;

  static int turns() { return 4; }
  bool is_aligned_otherwise() const { return is_aligned(bias.data); }

  template <class Team>
  __device__ __forceinline__ void operator()(Team& team) const {
    team.start();
    typename Team::Held biases = team.load(bias), dbiases{};
    team.widen(biases, bias);
    for (; team.next(); team.refill()) {
      team.each_pack([&](int k) {
        auto v = kBackward ? team.read(0, k) : team.raw(0, k).floats();
        team.each([&](int i) { v[i] += biases[k][i]; });
        if constexpr (kBackward) {
          const auto dy = team.read(1, k);
          if (tanh) team.each([&](int i) { v[i] = unary_backward<UnaryOp::gelu_tanh, float, Math>(dy[i], v[i]); });
          else team.each([&](int i) { v[i] = unary_backward<UnaryOp::gelu, float, Math>(dy[i], v[i]); });
          team.each([&](int i) { dbiases[k][i] += v[i]; });
        } else {
          if (tanh) team.each([&](int i) { v[i] = unary<UnaryOp::gelu_tanh, float, Math>(v[i]); });
          else team.each([&](int i) { v[i] = unary<UnaryOp::gelu, float, Math>(v[i]); });
        }
        team.write(this->out, k, v);
      });
    }
    if constexpr (kBackward) team.store_column_sums(dbias.own(), dbiases);
  }
};

}  // namespace

void GpuRowKernels::bias_gelu(const View& y, const View& x, const View& bias, bool tanh) {
  dispatch_float(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_rows(BiasGelu<T, false>{{{Matrix<T>(x)}, Matrix<T>(y)}, ColumnVector(bias), tanh, {}}, x.shape);
  });
}

void GpuRowKernels::bias_gelu_backward(const View& dx, const GradientSink& dbias, const View& dy, const View& x,
                                       const View& bias, bool tanh) {
  dispatch_float(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    BiasGelu<T, true> kernel{{{Matrix<T>(x), Matrix<T>(dy)}, Matrix<T>(dx)}, ColumnVector(bias), tanh, {}};
    const RowLaunch run(kernel, x.shape, true);
    const ColumnSums sums({dbias, {}}, x.shape[1], run.groups());
    kernel.dbias = sums.partials(0);
    run(kernel);
    sums.finish();
  });
}

}  // namespace retape::detail::gpu
