#include <retape/backends/gpu/fast_math.hpp>
#include <retape/backends/gpu/rows/kernels.hpp>
#include <retape/backends/gpu/rows/launch.hpp>

namespace retape::detail::gpu {
namespace {

template <UnaryOp kOp>
__device__ __forceinline__ float activation(float x) {
  return unary<kOp, float, FastMath>(x);
}
template <UnaryOp kOp>
__device__ __forceinline__ float activation_backward(float dy, float x) {
  return unary_backward<kOp, float, FastMath>(dy, x);
}

/// The inputs are gate and up. Backward also reads dy, and writes dgate to `out` and dup to `dup`.
template <class T>
struct SwiGlu : RowKernel<T, 2, 3> {
  static constexpr int kBlocks = 2;
  Matrix<T> dup;

  static int turns() { return 1; }
  bool is_aligned_otherwise() const { return dup.has_aligned_rows(); }

  template <class Team>
  __device__ __forceinline__ void operator()(Team& team) const {
    for (team.start(); team.next(); team.refill()) {
      team.each_pack([&](int k) {
        const Pack<T> gate = team.raw(0, k), up = team.raw(1, k);
        const auto gated = team.map([&](int i) { return activation<UnaryOp::silu>(gate[i]); });
        if (dup.data == nullptr) return team.write(this->out, k, team.map([&](int i) { return gated[i] * up[i]; }));
        const Pack<T> dy = team.raw(2, k);
        const auto dgate = team.map([&](int i) { return activation_backward<UnaryOp::silu>(dy[i] * up[i], gate[i]); });
        team.write(this->out, k, dgate);
        team.write(dup, k, team.map([&](int i) { return dy[i] * gated[i]; }));
      });
    }
  }
};

/// Its inputs are x, and for backward dy.
template <class T, bool kBackward>
struct BiasGelu : RowKernel<T, 2, kBackward ? 2 : 1> {
  static constexpr int kBlocks = kBackward ? 1 : 2;
  static constexpr bool kKeepsColumns = true;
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
          if (tanh) team.each([&](int i) { v[i] = activation_backward<UnaryOp::gelu_tanh>(dy[i], v[i]); });
          else team.each([&](int i) { v[i] = activation_backward<UnaryOp::gelu>(dy[i], v[i]); });
          team.each([&](int i) { dbiases[k][i] += v[i]; });
        } else {
          if (tanh) team.each([&](int i) { v[i] = activation<UnaryOp::gelu_tanh>(v[i]); });
          else team.each([&](int i) { v[i] = activation<UnaryOp::gelu>(v[i]); });
        }
        team.write(this->out, k, v);
      });
    }
    if constexpr (kBackward) team.store_column_sums(dbias.own(), dbiases);
  }
};

}  // namespace

void GpuRowKernels::swiglu(const View& y, const View& gate, const View& up) { swiglu_backward(y, {}, {}, gate, up); }

void GpuRowKernels::swiglu_backward(const View& dgate, const View& dup, const View& dy, const View& gate,
                                    const View& up) {
  // Rows without gaps are one long row, which is made of whole packs whatever their width.
  const auto is_dense = [](const View& x) { return !x || x.strides[0] == x.shape[1]; };
  const bool joins = gate.shape[1] % 8 != 0 && gate.shape.numel() < 1 << 30 &&
                     std::ranges::all_of(std::array{dgate, dup, dy, gate, up}, is_dense);
  dispatch_float(gate.dtype, [&]<class T>(T) {
    const auto rows = [&](const View& x) {
      return Matrix<T>(joins && x ? View{x.data, x.dtype, {1, x.shape.numel()}, {0, 1}} : x);
    };
    launch_rows(SwiGlu<T>{{{rows(gate), rows(up), rows(dy)}, rows(dgate)}, rows(dup)},
                joins ? Shape{1, gate.shape.numel()} : gate.shape);
  });
}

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
