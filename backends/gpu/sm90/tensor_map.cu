#include <cudaTypedefs.h>

#include <retape/backends/gpu/attention/tiers.hpp>
#include <retape/backends/gpu/sm90/pipeline.hpp>
#include <retape/core/error.hpp>

namespace retape::detail::gpu::sm90 {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault) != cudaSuccess ||
      function == nullptr)
    throw DeviceError(error_prefix() + "the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

bool has_tensor_map(const View& x) {
  for (int axis = 0; axis < 3; ++axis)
    if (x.shape[axis] > 1 && (x.strides[axis] == 0 || x.strides[axis] >= std::int64_t{1} << 39)) return false;
  return has_aligned_rows(x);
}

CUtensorMap tensor_map(const View& x, int rows) {
  static const auto encode = find_encoder();
  cuuint64_t sizes[4];
  cuuint64_t stride_bytes[3];
  for (int i = 0; i < 4; ++i) sizes[i] = x.shape[3 - i];
  for (int i = 0; i < 3; ++i) stride_bytes[i] = 2 * (x.shape[2 - i] > 1 ? x.strides[2 - i] : x.shape[3]);
  const cuuint32_t box[] = {kPanelColumns, static_cast<cuuint32_t>(rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, x.data, sizes, stride_bytes, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw DeviceError(error_prefix() + "the driver refused a tensor map for " + to_string(x.shape) + " with strides " +
                      to_string(x.strides) + ": error " + std::to_string(status));
  return map;
}

bool serves_attention(const AttentionArgs& args) {
  const bool fits =
      args.q.dtype == f32 ? args.q.shape[3] <= 64 && args.dropout.query_words == nullptr : args.q.shape[3] <= 128;
  return fits && !args.bias && !args.mask && has_plain_scale(args) && has_tensor_map(args.q) &&
         has_tensor_map(args.k) && has_tensor_map(args.v) && has_aligned_rows(args.out);
}

bool serves_attention(const AttentionGradients& gradients) {
  return has_tensor_map(gradients.dout) && has_aligned_rows(gradients.dq) && has_aligned_rows(gradients.dk) &&
         has_aligned_rows(gradients.dv);
}

}  // namespace retape::detail::gpu::sm90
