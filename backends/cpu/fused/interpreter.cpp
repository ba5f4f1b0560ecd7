// Runs a fused program with the vector kernels, one tile at a time.

#include <algorithm>
#include <retape/backends/cpu/elements.hpp>
#include <retape/backends/cpu/fused/schedule.hpp>
#include <retape/backends/cpu/primitives.hpp>
#include <retape/core/formulas/elementwise.hpp>

namespace retape::detail::cpu {
namespace {

using Kind = Instruction::Kind;
using Step = Schedule::Step;

struct TileValues {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  bool repeats = false;  // one value for each row
};

void* advanced(void* data, DType dtype, std::int64_t count) {
  return static_cast<std::byte*>(data) + count * static_cast<std::int64_t>(size_of(dtype));
}

/// An operation on contiguous values, before its rounding. Not for a copy.
void apply(const Instruction& instruction, SpanKernel kernel, DType from, void* out,
           const std::array<const void*, 3>& in, std::int64_t count) {
  const Operation& operation = instruction.operation;
  const DType dtype = held_as(instruction.dtype);
  if (operation.kind == Operation::Kind::compare) {
    with_compute_type(from, [&]<class T>(T) {
      const auto *a = static_cast<const T*>(in[0]), *b = static_cast<const T*>(in[1]);
      with_op(operation.compare, [=](auto op) {
#pragma omp simd
        for (std::int64_t k = 0; k < count; ++k) static_cast<float*>(out)[k] = compare(op(), a[k], b[k]) ? 1.0F : 0.0F;
      });
    });
  } else if (operation.kind == Operation::Kind::where) {
    with_compute_type(dtype, [&]<class T>(T) {
      const auto* chosen = static_cast<const float*>(in[0]);
      const auto *first = static_cast<const T*>(in[1]), *second = static_cast<const T*>(in[2]);
#pragma omp simd
      for (std::int64_t k = 0; k < count; ++k) {
        const T a = first[k], b = second[k];
        static_cast<T*>(out)[k] = chosen[k] != 0 ? a : b;
      }
    });
  } else {
    kernel(out, in[0], in[1] != nullptr ? in[1] : in[0], count);
  }
}

class Interpreter {
 public:
  Interpreter(const Schedule& schedule, std::byte* scratch, const Task& task)
      : schedule_(schedule), code_(schedule.program.code), steps_(schedule.steps), scratch_(scratch), task_(task) {}

  void run() {
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (code_[i].kind == Kind::number)
        fill_run(scratch_ + steps_[i].scratch, dtype_of_values(i), 1, code_[i].number, 1);
      if (code_[i].kind == Kind::sum_columns)
        fill_run(in_memory(i).data, dtype_of_values(i), 1, 0, task_.end_column - task_.first_column);
    }
    const std::int64_t run = schedule_.rows_in_run;
    for (row_ = task_.first_row; row_ < task_.end_row; row_ += rows_) {
      rows_ = std::min({schedule_.tile_rows, task_.end_row - row_, run - row_ % run});
      for (const Schedule::Phase& phase : schedule_.phases) {
        for (const int i : phase.once) execute(i, {1, rows_});
        for (column_ = task_.first_column; column_ < task_.end_column; column_ += kTileElements) {
          columns_ = std::min(kTileElements, task_.end_column - column_);
          for (const auto& [chain, i] : phase.passes) {
            if (i < 0) run_chain(chain);
            else execute(i, {steps_[i].is_one_row ? 1 : rows_, columns_});
          }
        }
      }
    }
  }

 private:
  DType dtype_of_values(int i) const { return held_as(code_[i].dtype); }
  const Access& access_of(int i) const { return schedule_.program.accesses[code_[i].access]; }

  /// The current tile in the memory that an instruction accesses: dense rows, or the task's partial sums of columns.
  TileValues in_memory(int i) const {
    if (code_[i].kind == Kind::sum_columns)
      return {advanced(access_of(i).data, dtype_of_values(i), task_.part * schedule_.width + column_), 0};
    const Layout<1>& rows = steps_[i].rows;
    const std::int64_t first = rows.rank == 1 ? row_ * rows.strides[0][0] : rows.offsets(row_)[0];
    return {advanced(access_of(i).data, access_of(i).dtype, first + column_), rows.strides[0][0]};
  }

  /// Where an instruction's values for the current tile lie: in a tensor's memory, or in scratch. Per-row values are
  /// stored side by side, as one row.
  TileValues place_of(int i) const {
    const Step& step = steps_[i];
    if (step.is_in_place) return in_memory(i);
    if (step.stored_by >= 0) return in_memory(step.stored_by);
    return {advanced(scratch_ + step.scratch, dtype_of_values(i), step.spans_row ? column_ : 0),
            step.is_one_row ? 0 : columns_};
  }

  /// Instruction i's values as an operand over a whole tile. A number, or a value for each row, repeats along columns.
  TileValues broadcast(int i) const {
    if (steps_[i].is_wide) return place_of(i);
    return {place_of(i).data, code_[i].kind == Kind::number ? 0 : 1, true};
  }

  TileValues input(int reader, int k) const {
    const int i = code_[reader].inputs[k];
    const bool runs_once = !steps_[reader].is_wide && code_[reader].kind != Kind::reduce_row;
    return runs_once && code_[i].kind != Kind::number ? place_of(i) : broadcast(i);
  }

  void run_chain(const std::vector<Link>& chain) {
    ops_.clear();
    ops_.reserve(chain.size());
    folds_.clear();
    for (const Link& link : chain) {
      const int i = link.value;
      StripOp& op = ops_.emplace_back(StripOp{link.code, link.kernel, scratch_ + steps_[i].strip});
      op.comparison = link.comparison;
      op.is_strip = link.place != Link::Place::values && link.place != Link::Place::tensor;
      if (link.place == Link::Place::partials) {
        folds_.push_back({code_[i].operation.binary, static_cast<float*>(static_cast<void*>(op.operand)),
                          static_cast<float*>(place_of(i).data), column_ > 0});
      } else if (!op.is_strip) {
        const bool is_tensor = link.place == Link::Place::tensor;
        const TileValues operand = is_tensor ? in_memory(i) : broadcast(i);
        const auto bytes =
            static_cast<std::int64_t>(size_of(is_tensor && steps_[i].has_dense_rows ? code_[i].dtype : f32));
        op.operand = static_cast<std::byte*>(operand.data);
        op.row_bytes = operand.row_stride * bytes;
        op.column_bytes = operand.repeats ? 0 : bytes;
      }
    }
    run_strips(ops_, folds_, {rows_, columns_});
  }

  static bool is_dense(const TileValues& x, TileSize size) {
    return !x.repeats && (size.rows == 1 || x.row_stride == size.columns);
  }

  /// Input k of instruction `reader` as one contiguous run. A strided or broadcast input is copied to a temporary.
  void* dense_input(int reader, int k, TileSize size) const {
    const TileValues x = input(reader, k);
    if (is_dense(x, size)) return x.data;
    void* copy = scratch_ + schedule_.temporaries[k];
    with_compute_type(dtype_of_values(code_[reader].inputs[k]), [&]<class T>(T) {
      for (std::int64_t row = 0; row < size.rows; ++row) {
        const T* from = static_cast<const T*>(x.data) + row * x.row_stride;
        if (x.repeats) std::fill_n(static_cast<T*>(copy) + row * size.columns, size.columns, *from);
        else std::copy_n(from, size.columns, static_cast<T*>(copy) + row * size.columns);
      }
    });
    return copy;
  }

  /// Calls action(part of the access, the same part of the dense `values`, columns, rows) for blocks along the access's
  /// last two axes.
  template <class Action>
  void for_each_block(int i, TileSize size, void* values, const Action& action) const {
    const std::int64_t first = steps_[i].is_wide ? row_ * schedule_.width + column_ : row_,
                       count = size.rows * size.columns;
    const View tensor{access_of(i).data, access_of(i).dtype};
    for_each_tile(steps_[i].points, first, first + count, count,
                  [&](const auto& offsets, std::int64_t columns, std::int64_t rows) {
                    action(tile_at(tensor, steps_[i].points, offsets, 0),
                           TileView{values, dtype_of_values(i), 1, columns}, columns, rows);
                    values = advanced(values, dtype_of_values(i), columns * rows);
                  });
  }

  void execute(int i, TileSize size) const {
    const Instruction& instruction = code_[i];
    void* out = place_of(i).data;
    switch (instruction.kind) {
      case Kind::load:
        if (steps_[i].is_in_place) break;
        for_each_block(i, size, out,
                       [](const TileView& tensor, const TileView& values, std::int64_t columns, std::int64_t rows) {
                         convert_tile(values, tensor, columns, rows);
                       });
        break;
      case Kind::number: break;  // set once for the task
      case Kind::position:
      case Kind::gather: break;  // only in a GPU's programs
      case Kind::compute: compute(i, size); break;
      case Kind::reduce_row: reduce(i, size); break;
      case Kind::store: store(i, size); break;
      case Kind::sum_columns: sum_columns(i, size); break;
    }
  }

  void compute(int i, TileSize size) const {
    const Instruction& instruction = code_[i];
    const DType dtype = dtype_of_values(i), from = dtype_of_values(instruction.inputs[0]);
    const TileValues out = place_of(i);
    const std::int64_t count = size.rows * size.columns;
    const bool rounds = dtype != instruction.dtype && instruction.operation.kind != Operation::Kind::compare;
    void* spare = scratch_ + schedule_.temporaries[3];
    // A result that must be rounded is held in a wider dtype than its tensor's, so it is never computed in place. Its
    // `out` is then contiguous scratch, and `spare` is free for the rounding.
    void* result = is_dense(out, size) ? out.data : spare;
    if (instruction.operation.kind == Operation::Kind::copy) {
      convert_run(rounds ? spare : result, instruction.dtype, 1, dense_input(i, 0, size), from, 1, count);
    } else {
      std::array<const void*, 3> in{};
      for (int k = 0; k < 3 && instruction.inputs[k] >= 0; ++k) in[k] = dense_input(i, k, size);
      apply(instruction, steps_[i].span, from, result, in, count);
    }
    if (rounds) {
      if (instruction.operation.kind != Operation::Kind::copy)
        convert_run(spare, instruction.dtype, 1, result, dtype, 1, count);
      convert_run(result, dtype, 1, spare, instruction.dtype, 1, count);
    }
    for (std::int64_t row = 0; row < size.rows && result != out.data; ++row)
      convert_run(advanced(out.data, dtype, row * out.row_stride), dtype, 1,
                  advanced(result, dtype, row * size.columns), dtype, 1, size.columns);
  }

  /// A row of several tiles is combined tile by tile.
  void reduce(int i, TileSize size) const {
    const DType dtype = dtype_of_values(i);
    void* totals = column_ == 0 ? place_of(i).data : scratch_ + schedule_.temporaries[3];
    TileValues terms = input(i, 0);
    if (terms.repeats) terms = {dense_input(i, 0, size), size.columns};
    with_compute_type(dtype, [&]<class T>(T) {
      const BinaryOp op = code_[i].operation.binary;
      for (std::int64_t row = 0; row < size.rows; ++row) {
        const T* x = static_cast<const T*>(terms.data) + row * terms.row_stride;
        T total = x[0];
        for (std::int64_t k = 1; k < size.columns; ++k) {
          if (op == BinaryOp::add) total = binary<BinaryOp::add>(total, x[k]);
          else total = op == BinaryOp::max ? binary<BinaryOp::max>(total, x[k]) : binary<BinaryOp::min>(total, x[k]);
        }
        static_cast<T*>(totals)[row] = total;
      }
    });
    if (column_ > 0) steps_[i].span(place_of(i).data, place_of(i).data, totals, 1);
  }

  void store(int i, TileSize size) const {
    if (steps_[code_[i].inputs[0]].stored_by == i) return;
    for_each_block(i, size, dense_input(i, 0, size), convert_tile);
  }

  void sum_columns(int i, TileSize size) const {
    const DType dtype = dtype_of_values(i);
    const TileValues sums = in_memory(i);
    with_compute_type(dtype, [&, terms = dense_input(i, 0, size)]<class T>(T) {
      for (std::int64_t row = 0; row < size.rows; ++row)
        for (std::int64_t k = 0; k < size.columns; ++k)
          static_cast<T*>(sums.data)[k] += static_cast<const T*>(terms)[row * size.columns + k];
    });
  }

  const Schedule& schedule_;
  const std::vector<Instruction>& code_;
  const std::vector<Step>& steps_;
  std::byte* scratch_;
  Task task_;
  std::vector<StripOp> ops_;  // of the chain that runs
  std::vector<Fold> folds_;
  std::int64_t row_ = 0, rows_ = 0, column_ = task_.first_column, columns_ = 0;
};

}  // namespace

void interpret(const Schedule& schedule, std::byte* scratch, const Task& task) {
  Interpreter(schedule, scratch, task).run();
}

}  // namespace retape::detail::cpu
