#include <retape/backends/gpu/sm80/attention_key_kernel.hpp>

namespace retape::detail::gpu::sm80 {

void key_gradients(const BackwardParams& params) {
  dispatch_float(params.args.q.dtype, [&]<class T>(T) {
    dispatch_dim(params.args, [&](auto dim) {
      constexpr int kRowBytes = dim * sizeof(T);
      if constexpr (kHasFastKernels<T, dim>) {
        if (params.plain) return launch_key_gradients<Layout<T, dim, 256 / kRowBytes, kRowBytes / 4, false>>(params);
      }
      if constexpr (kRowBytes > 512) {
        if (has_room_for_widest_tiles()) launch_key_gradients<PairedLayout<T, dim>>(params);
        else launch_key_gradients<TwoWarpLayout<T, dim>>(params);
      } else {
        if constexpr (kPieces<T> == 2 && dim == 128) {
          if (pairs_warps(params.args.k)) return launch_key_gradients<PairedLayout<T, dim>>(params);
        }
        launch_key_gradients<Layout<T, dim, 1, kRowBytes <= 256 ? 32 : 16, true>>(params);
      }
    });
  });
}

}  // namespace retape::detail::gpu::sm80
