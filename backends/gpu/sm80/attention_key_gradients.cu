#include <retape/backends/gpu/sm80/attention_key_kernel.hpp>

namespace retape::detail::gpu::sm80 {

void key_gradients(const BackwardParams& params) {
  dispatch_float(params.args.q.dtype, [&]<class T>(T) {
    dispatch_dim(params.args, [&](auto dim) {
      if constexpr (kHasFastKernels<T, dim>) {
        constexpr int kRowBytes = dim * sizeof(T);
        if (params.plain) return launch_key_gradients<Layout<T, dim, 256 / kRowBytes, kRowBytes / 4, false>>(params);
      }
      dispatch_general_layout<T, dim>(params.args.k, [&]<class L>(L) { launch_key_gradients<L>(params); });
    });
  });
}

}  // namespace retape::detail::gpu::sm80
