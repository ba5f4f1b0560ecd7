#pragma once

// y = relu(gate)^2 * up and its gradients, one element at a time, for the CPU and the GPU alike.

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

template <class T>
HOST_DEVICE T positive_part(T x) {
  return x < 0 ? T{0} : x;
}

template <class T>
struct ForwardKernel {
  const T *gate, *up;
  T* y;

  HOST_DEVICE void operator()(std::int64_t i) const {
    const T open = positive_part(gate[i]);
    y[i] = open * open * up[i];
  }
};

template <class T>
struct BackwardKernel {
  const T *gate, *up, *dy;
  T *dgate, *dup;

  HOST_DEVICE void operator()(std::int64_t i) const {
    const T open = positive_part(gate[i]), common = open * dy[i];
    dgate[i] = 2 * common * up[i];
    dup[i] = common * open;
  }
};

/// Queues kernel(i) for every i below count. Defined in kernels.cu.
template <class Kernel>
void launch_on_gpu(const Kernel& kernel, std::int64_t count, void* stream);
