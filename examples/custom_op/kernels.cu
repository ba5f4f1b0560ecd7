#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels.hpp"

template <class Kernel>
__global__ void for_each_element(Kernel kernel, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) kernel(i);
}

template <class Kernel>
void launch_on_gpu(const Kernel& kernel, std::int64_t count, void* stream) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
  for_each_element<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel, count);
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

template void launch_on_gpu(const ForwardKernel<float>&, std::int64_t, void*);
template void launch_on_gpu(const ForwardKernel<double>&, std::int64_t, void*);
template void launch_on_gpu(const BackwardKernel<float>&, std::int64_t, void*);
template void launch_on_gpu(const BackwardKernel<double>&, std::int64_t, void*);
