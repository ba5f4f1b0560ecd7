// Matrix products through cuBLASLt. It is column-major, so it is asked for the transpose: c^T = b^T a^T.

#include <cublasLt.h>

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <retape/backends/gpu/gemm/gemm.hpp>
#include <retape/backends/gpu/queue.hpp>
#include <retape/core/check.hpp>
#include <retape/core/device_table.hpp>
#include <retape/core/interfaces/matrices.hpp>
#include <retape/core/ordering.hpp>
#include <vector>

namespace retape::detail::gpu {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  static_cast<void>(cudaGetLastError());
  if (status == CUBLAS_STATUS_ALLOC_FAILED) fail<OutOfMemoryError>("cuBLASLt ran out of memory");
  fail<DeviceError>("cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

cudaDataType_t type_of(DType dtype) {
  if (dtype == f16) return CUDA_R_16F;
  if (dtype == bf16) return CUDA_R_16BF;
  if (dtype == f32) return CUDA_R_32F;
  if (dtype == f64) return CUDA_R_64F;
  unsupported_dtype(dtype);
}

bool is_row_major(const View& x) { return x.strides[2] == 1 && (x.strides[1] >= x.shape[2] || x.shape[1] == 1); }

/// One operand as it lies in memory: `lines` contiguous runs of `length` elements.
struct Matrix {
  DType dtype;
  bool row_major;
  std::int64_t length, lines, leading, batch, batch_stride;
  std::uint32_t alignment;

  explicit Matrix(const View& x)
      : dtype(x.dtype),
        row_major(is_row_major(x)),
        length(x.shape[row_major ? 2 : 1]),
        lines(x.shape[row_major ? 1 : 2]),
        leading(std::max(x.strides[row_major ? 1 : 2], length)),
        batch(x.shape[0]),
        batch_stride(batch > 1 ? x.strides[0] : 0) {
    const std::uintptr_t bits =
        reinterpret_cast<std::uintptr_t>(x.data) | ((leading | batch_stride) * size_of(dtype)) | 256U;
    alignment = static_cast<std::uint32_t>(bits & -bits);
  }

  void describe(cublasLtMatrixLayoutOpaque_t& layout) const {
    const auto count = static_cast<std::int32_t>(batch);
    check(cublasLtMatrixLayoutInit(&layout, type_of(dtype), length, lines, leading));
    check(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
    check(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batch_stride,
                                           sizeof batch_stride));
  }

  auto operator<=>(const Matrix&) const = default;
};

struct Problem {
  Matrix a, b, c;
  bool bias;

  std::int64_t inner() const { return a.row_major ? a.length : a.lines; }
  auto operator<=>(const Problem&) const = default;
};

class Plan {
 public:
  Plan(cublasLtHandle_t handle, const Problem& problem, const GemmArgs& args, int wanted_algorithms) : handle_(handle) {
    const bool wide = problem.a.dtype == f64;
    check(cublasLtMatmulDescInit(&operation_, wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                 wide ? CUDA_R_64F : CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem.b.row_major ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem.a.row_major ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (problem.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data);
    }
    problem.a.describe(a_);
    problem.b.describe(b_);
    problem.c.describe(c_);
    choose_algorithms(problem, wanted_algorithms);
  }

  bool is_possible() const { return !algorithms_.empty(); }
  bool wants_timing() const { return algorithms_.size() > 1 && !timed_; }

  /// Timing may choose differently in the next process, so deterministic runs keep to the library's first choice.
  void run(const GemmArgs& args) { check(run(modes().deterministic ? 0 : fastest_, args, args.c.data)); }

  void time_algorithms(const GemmArgs& args) {
    constexpr int kRounds = 3;
    // In f32, timing serves only to avoid a split-k kernel that waits on a lock. Another algorithm must be 2.5 times as
    // fast as the first choice, so that timing noise does not change the results from run to run.
    const double worth_changing = args.a.dtype == f32 ? 0.4 : 0.985;
    timed_ = true;
    std::optional<Buffer> spare;  // the timed runs write here, so that c keeps its sum
    if (args.accumulate)
      spare.emplace(current_device(), args.c.shape[1] * Matrix(args.c).leading * size_of(args.c.dtype));
    void* out = spare ? spare->data() : args.c.data;
    auto* stream = static_cast<Stream>(current_stream());
    std::vector<double> seconds(algorithms_.size(), 1e9);
    // The algorithms are interleaved, because the GPU's clock drifts. The untimed run loads the kernel and hides the
    // timed run's launch latency.
    for (int round = 0; round < kRounds; ++round) {
      for (std::size_t i = 0; i < algorithms_.size(); ++i) {
        if (run(i, args, out) != CUBLAS_STATUS_SUCCESS) continue;
        const StreamEvent start(stream);
        check(run(i, args, out));
        seconds[i] = std::min(seconds[i], StreamEvent(stream).seconds_since(start));
      }
    }
    seconds[0] *= worth_changing;
    fastest_ = std::ranges::min_element(seconds) - seconds.begin();
  }

 private:
  using Algorithm = cublasLtMatmulHeuristicResult_t;

  /// The algorithms that cuBLASLt's heuristic suggests, best first.
  std::vector<Algorithm> suggested(const Problem& problem, int count, std::uint64_t workspace_bytes) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
    // The other ways to split k round partial sums to 16 bits.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.c.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.c.alignment);

    int found = 0;
    std::vector<Algorithm> algorithms(count);
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &b_, &a_, &c_, &c_, &preference,
                                                                 count, algorithms.data(), &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) check(status);
    algorithms.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);
    return algorithms;
  }

  /// Algorithm 66 can drop the last terms when its split-k count does not divide k (cuBLAS release notes, known bug
  /// 6580689, from CUDA 12.6 on). This lowers the count to the next divisor of k. Returns the new count over the
  /// suggested count, or 0 if the algorithm cannot be used.
  double mend_split(Algorithm& x, std::int64_t k) {
    const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t name) {
      std::int32_t value = 0;
      std::size_t written = 0;
      check(cublasLtMatmulAlgoConfigGetAttribute(&x.algo, name, &value, sizeof value, &written));
      return value;
    };
    const std::int32_t suggested_parts = get(CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
    if (get(CUBLASLT_ALGO_CONFIG_ID) != 66 || suggested_parts <= 1 || k % suggested_parts == 0) return 1;
    std::int32_t parts = suggested_parts;
    while (k % parts != 0) --parts;
    const std::uint32_t scheme = parts > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
    check(cublasLtMatmulAlgoConfigSetAttribute(&x.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts, sizeof parts));
    check(cublasLtMatmulAlgoConfigSetAttribute(&x.algo, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, &scheme, sizeof scheme));
    Algorithm checked{};
    if (cublasLtMatmulAlgoCheck(handle_, &operation_, &b_, &a_, &c_, &c_, &x.algo, &checked) != CUBLAS_STATUS_SUCCESS)
      return 0;
    x.workspaceSize = checked.workspaceSize;
    return static_cast<double>(parts) / suggested_parts;
  }

  /// The suggested algorithms after mend_split(). Those that lost over half their splits, and so their speed, come
  /// last.
  std::vector<Algorithm> trusted(const Problem& problem, int count, std::uint64_t workspace_bytes) {
    constexpr int kAlternatives = 16;
    std::vector<Algorithm> fast, slow;
    for (const int asked : {count, kAlternatives}) {
      slow.clear();
      for (Algorithm x : suggested(problem, asked, workspace_bytes))
        if (const double share = mend_split(x, problem.inner()); share > 0) (share >= 0.5 ? fast : slow).push_back(x);
      if (!fast.empty()) break;
    }
    fast.insert(fast.end(), slow.begin(), slow.end());
    fast.resize(std::min<std::size_t>(fast.size(), count));
    return fast;
  }

  void choose_algorithms(const Problem& problem, int count) {
    // Given a workspace, the library may split even a short k in f32, with a kernel that then waits 50 us on a lock.
    constexpr std::int64_t kShort = 256;
    if (problem.a.dtype == f32 && problem.inner() < kShort) algorithms_ = trusted(problem, count, 0);
    if (!algorithms_.empty()) return;
    // With a smaller limit on the workspace, the library may choose a kernel that is 200 times slower, even where the
    // fast kernel needs little workspace.
    algorithms_ = trusted(problem, count, 32 << 20);
    // The largest workspaces gain little, and would show in the peak memory.
    const auto is_greedy = [](const Algorithm& x) { return x.workspaceSize > 24 << 20; };
    if (!std::ranges::all_of(algorithms_, is_greedy)) std::erase_if(algorithms_, is_greedy);

    // A workspace of one word is a counter of tiles. Clearing it stalls a graph for about 8 us, and without a workspace
    // the library offers the same kernels with their tiles in a fixed order.
    const auto counts_tiles = [](const Algorithm& x) { return x.workspaceSize == sizeof(std::uint32_t); };
    const bool first_counts = !algorithms_.empty() && counts_tiles(algorithms_.front());
    // A longer k in f32 may get the kernel with the lock too, so a choice with a workspace is timed against one
    // without.
    const bool may_lock =
        problem.a.dtype == f32 && problem.c.batch == 1 && !algorithms_.empty() && algorithms_.front().workspaceSize > 0;
    if (!first_counts && !may_lock && count == 1) return;
    const std::vector<Algorithm> plain = trusted(problem, count, 0);
    if (!plain.empty()) std::erase_if(algorithms_, counts_tiles);
    algorithms_.insert(first_counts ? algorithms_.begin() : algorithms_.end(), plain.begin(), plain.end());
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, name, static_cast<const void*>(&value), sizeof value));
  }

  cublasStatus_t run(std::size_t choice, const GemmArgs& args, void* out) {
    static constexpr std::array<float, 2> kFloats{0, 1};
    static constexpr std::array<double, 2> kDoubles{0, 1};
    const auto factor = [&](bool one) -> const void* {
      if (args.a.dtype == f64) return &kDoubles[one ? 1 : 0];
      return &kFloats[one ? 1 : 0];
    };
    if (args.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data);
    const Algorithm& chosen = algorithms_[choice];
    std::optional<Buffer> workspace;
    if (chosen.workspaceSize > 0) workspace.emplace(current_device(), chosen.workspaceSize);
    return cublasLtMatmul(handle_, &operation_, factor(true), args.b.data, &b_, args.a.data, &a_,
                          factor(args.accumulate), args.c.data, &c_, out, &c_, &chosen.algo,
                          workspace ? workspace->data() : nullptr, chosen.workspaceSize,
                          static_cast<Stream>(current_stream()));
  }

  cublasLtHandle_t handle_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, c_{};
  std::vector<Algorithm> algorithms_;
  std::size_t fastest_ = 0;
  bool timed_ = false;
};

/// A 16-bit product that takes long enough to be worth timing, or splitting.
bool is_large(const GemmArgs& args) {
  return size_of(args.a.dtype) == 2 && args.c.shape[0] == 1 && args.c.shape.numel() * args.a.shape[2] >= (1LL << 31);
}

bool may_time(const GemmArgs& args) {
  constexpr std::int64_t kLargestSpare = 8 << 20;  // elements; a larger copy of c would show in the peak memory
  return !modes().deterministic && !is_capturing() && (!args.accumulate || args.c.shape.numel() <= kLargestSpare);
}

/// One device's handle and plans.
class Library {
 public:
  Library() { check(cublasLtCreate(&handle_)); }

  /// False, with nothing done, if cuBLASLt has no algorithm.
  bool run(const GemmArgs& args) {
    constexpr std::size_t kMaxPlans = 4096;
    constexpr int kTimedAlgorithms = 8;
    const Problem problem{Matrix(args.a), Matrix(args.b), Matrix(args.c), static_cast<bool>(args.bias)};
    const auto fits = [](const Matrix& x) { return std::max(x.leading, x.lines) <= INT32_MAX; };
    // The heuristic cannot be told of a bias that is less aligned than c.
    const std::uint32_t bias_alignment = std::min(problem.c.alignment, 16U);
    if (!fits(problem.a) || !fits(problem.b) || !fits(problem.c) || !problem.c.row_major) return false;
    if (!is_aligned(args.bias.data, bias_alignment)) return run_with_aligned_bias(args);

    const std::lock_guard lock(mutex_);
    if (plans_.size() == kMaxPlans) plans_.clear();
    Plan& plan =
        plans_.try_emplace(problem, handle_, problem, args, is_large(args) ? kTimedAlgorithms : 1).first->second;
    if (!plan.is_possible()) return false;
    if (plan.wants_timing() && timing_left_.count() > 0 && may_time(args)) {
      const auto start = std::chrono::steady_clock::now();
      plan.time_algorithms(args);
      timing_left_ -= std::chrono::steady_clock::now() - start;
    }
    plan.run(args);
    ++context().launches;
    return true;
  }

 private:
  bool run_with_aligned_bias(GemmArgs args) {
    const Buffer aligned(current_device(), args.bias.shape[0] * size_of(args.bias.dtype));
    const View given = args.bias;
    args.bias.data = aligned.data();
    backend(current_device()).primitives().copy(args.bias, given);
    return run(args);
  }

  cublasLtHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::map<Problem, Plan> plans_;
  /// The budget for timing algorithms over the whole process, so that neither start-up nor ever-changing shapes pay
  /// much.
  std::chrono::nanoseconds timing_left_ = std::chrono::seconds(1);
};

enum class Axis : std::uint8_t { batch, m, n, k };

GemmArgs part(GemmArgs args, Axis axis, std::int64_t first, std::int64_t count) {
  const auto narrow = [&](View& x, int x_axis) { x = narrowed(x, x_axis, first, count); };
  if (axis != Axis::n) narrow(args.a, axis == Axis::k ? 2 : static_cast<int>(axis));
  if (axis != Axis::m) narrow(args.b, axis == Axis::k ? 1 : static_cast<int>(axis));
  if (axis != Axis::k) narrow(args.c, static_cast<int>(axis));
  if (axis == Axis::n) narrow(args.bias, 0);
  return args;
}

/// Where a product has to be cut in two.
struct Cut {
  Axis axis;
  std::int64_t at, size;
};

std::optional<Cut> needed_cut(const GemmArgs& args) {
  constexpr std::int64_t kMaxBatch = 1 << 15, kPack = 8, kLong = 256;
  const std::int64_t batch = args.c.shape[0], m = args.c.shape[1], n = args.c.shape[2], k = args.a.shape[2];
  if (batch > kMaxBatch) return Cut{Axis::batch, round_up(batch / 2, kMaxBatch / 2), batch};
  if (!is_large(args)) return std::nullopt;
  // The fast kernels want whole packs along each contiguous axis, so a few odd rows or columns go separately.
  const Matrix a(args.a), b(args.b);
  if (std::min({a.alignment, b.alignment, Matrix(args.c).alignment}) < 16) return std::nullopt;
  if (n % kPack != 0 && n > kLong) return Cut{Axis::n, n - n % kPack, n};
  if (m % kPack != 0 && m > kLong && !a.row_major) return Cut{Axis::m, m - m % kPack, m};
  if (k % kPack != 0 && k > kLong && (a.row_major || !b.row_major)) return Cut{Axis::k, k - k % kPack, k};
  return std::nullopt;
}

}  // namespace

void cublas_gemm(const GemmArgs& args) {
  if (const std::optional<Cut> cut = needed_cut(args)) {
    // The small part goes first. With a cut along k, only its few terms are then rounded twice.
    cublas_gemm(part(args, cut->axis, cut->at, cut->size - cut->at));
    GemmArgs rest = part(args, cut->axis, 0, cut->at);
    if (cut->axis == Axis::k) rest = {.a = rest.a, .b = rest.b, .c = rest.c, .accumulate = true};
    return cublas_gemm(rest);
  }
  static DeviceTable<Library> libraries;
  if (!libraries.get(current_device(), [] { return std::make_unique<Library>(); }).run(args)) portable_gemm(args);
}

}  // namespace retape::detail::gpu
