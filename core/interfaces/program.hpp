#pragma once

// What fusion asks a backend to run as one kernel: straight-line code that is evaluated at every point of a domain.

#include <array>
#include <cstdint>
#include <retape/core/interfaces/view.hpp>
#include <retape/core/operation.hpp>
#include <string>
#include <vector>

namespace retape::detail {

/// Where an array's element lies for each point of the domain.
struct Access {
  void* data = nullptr;  // null for a position, and until an output is allocated
  DType dtype = f32;
  Shape strides{};
  bool is_settled = false;  // no kernel that may still be running writes to it
};

/// The op that a user called, for messages that come after it has returned.
struct Origin {
  std::string op{}, module{};
  bool in_backward = false;
};

/// A value is computed in f32, f64 or i64 and then rounded to its dtype, so that it equals the eager op's result.
struct Instruction {
  enum class Kind : std::uint8_t {
    load,
    number,       // not rounded
    position,     // `number` plus the access's offset: an arange, or dropout's second input
    compute,      // an elementwise operation
    gather,       // a load, moved along one more axis by the index in its input
    reduce_row,   // over the width; every point of the row gets the result
    store,        // a value that is constant along the width has stride 0 there
    sum_columns,  // over the rows, into contiguous partial sums [outer, parts, width]
  };

  Kind kind = Kind::load;
  DType dtype = f32;
  std::array<int, 3> inputs{-1, -1, -1};  // earlier instructions
  int access = -1;
  Operation operation{};
  Scalar number{};
  std::int64_t indexed_size = 0, indexed_stride = 0;  // of a gather's axis
  const Origin* origin = nullptr;
};

/// The domain's axes form three groups, [outer, rows, width]. Without reductions all belong to the width.
struct Program {
  Shape sizes{};
  int rows_begin = 0, width_begin = 0;  // the width has at least one axis
  std::vector<Access> accesses{};
  std::vector<Instruction> code{};
  bool has_product = false;  // a matrix-vector product, which is bound by loading the matrix

  std::int64_t outer() const { return sizes.product(0, rows_begin); }
  std::int64_t rows() const { return sizes.product(rows_begin, width_begin); }
  std::int64_t width() const { return sizes.product(width_begin, sizes.rank()); }
  int count(Instruction::Kind kind) const;
  /// Whether the access has a non-zero stride along any axis in [first, last).
  bool moves(int access, int first, int last) const;
  /// For each instruction, whether its value changes along the axes in [first, last).
  std::vector<bool> varies(int first, int last) const;
  /// For each instruction, how many rounds of row reductions must end before it can run.
  std::vector<int> phases() const;
};

class FusedKernels {
 public:
  virtual ~FusedKernels() = default;

  /// Into how many parts run() will cut the rows for its column sums.
  virtual std::int64_t parts(const Program& program) = 0;
  /// An array that is stored may also be loaded, through the very same access.
  virtual void run(const Program& program) = 0;
  /// What run() runs, for people to read.
  virtual std::string source(const Program& program) = 0;
};

/// "silu", "mul" or "sum", say.
std::string name_of(const Instruction& instruction);

}  // namespace retape::detail
