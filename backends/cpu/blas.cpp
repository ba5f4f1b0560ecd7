#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <pthread.h>

#include <csignal>
#include <retape/backends/cpu/blas.hpp>
#include <retape/backends/cpu/parallel.hpp>
#include <retape/core/check.hpp>

namespace retape::detail::cpu {
namespace {

/// Blocks all signals but faults, and returns the thread's earlier mask.
sigset_t block_signals() {
  sigset_t blocked, earlier;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &earlier);
  return earlier;
}

/// oneDNN points the stack pointer into a heap block, where a signal handler's frame would overwrite the heap.
/// So signals wait until the product ends, and OpenMP's workers never take any.
class SignalsHeld {
 public:
  SignalsHeld() {
    if (thread_count() == 1) return;
#pragma omp parallel
    if (omp_get_thread_num() != 0) {
      [[maybe_unused]] thread_local const sigset_t once = block_signals();
    }
  }
  ~SignalsHeld() { pthread_sigmask(SIG_SETMASK, &earlier_, nullptr); }
  SignalsHeld(const SignalsHeld&) = delete;
  SignalsHeld& operator=(const SignalsHeld&) = delete;

 private:
  sigset_t earlier_ = block_signals();
};

}  // namespace

void gemm(std::int64_t m, std::int64_t n, std::int64_t k, float alpha, Matrix<float> a, Matrix<float> b, float beta,
          float* c, std::int64_t c_stride) {
  const SignalsHeld held;
  const dnnl_status_t status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, alpha, a.data,
                                          a.stride, b.data, b.stride, beta, c, c_stride);
  if (status == dnnl_out_of_memory) fail<OutOfMemoryError>("oneDNN found no memory for a matrix product");
  if (status != dnnl_success) {
    fail<DeviceError>("oneDNN refused [{}, {}] x [{}, {}] with status {}", m, k, k, n, static_cast<int>(status));
  }
}

// oneDNN has no f64, which is here for checking only.
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, double alpha, Matrix<double> a, Matrix<double> b, double beta,
          double* c, std::int64_t c_stride) {
  parallel_for(m, grain_for(n * k), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      double* row = c + i * c_stride;
      const auto left = [&](std::int64_t p) { return a.data[a.transposed ? p * a.stride + i : i * a.stride + p]; };
      for (std::int64_t j = 0; j < n; ++j) row[j] = beta == 0 ? 0 : beta * row[j];
      if (b.transposed) {
        for (std::int64_t j = 0; j < n; ++j) {
          double total = 0;
          for (std::int64_t p = 0; p < k; ++p) total += left(p) * b.data[j * b.stride + p];
          row[j] += alpha * total;
        }
      } else {
        for (std::int64_t p = 0; p < k; ++p) {
          const double factor = alpha * left(p);
#pragma omp simd
          for (std::int64_t j = 0; j < n; ++j) row[j] += factor * b.data[p * b.stride + j];
        }
      }
    }
  });
}

}  // namespace retape::detail::cpu
