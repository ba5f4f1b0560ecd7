#include <omp.h>

#include <exception>
#include <retape/backends/cpu/parallel.hpp>

namespace retape::detail::cpu {

int thread_count() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void run_in_parallel(std::int64_t count, int parts, void (*call)(const void*, std::int64_t, std::int64_t, int),
                     const void* body) {
  if (parts == 1) {
    call(body, 0, count, 0);
    return;
  }
  std::exception_ptr error;
  int failed_part = parts;
  // The team always has its full size, since OpenMP ends and restarts threads whenever that changes.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      call(body, count * part / parts, count * (part + 1) / parts, part);
    } catch (...) {
#pragma omp critical(retape_parallel_error)
      if (part < failed_part) {
        failed_part = part;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace retape::detail::cpu
