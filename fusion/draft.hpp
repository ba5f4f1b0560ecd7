#pragma once

// Turns the recipes behind some wanted values into straight-line code over one domain.

#include <optional>
#include <retape/fusion/index_map.hpp>

namespace retape::detail {

/// A value that a kernel is to evaluate.
struct Request {
  enum class Kind : std::uint8_t {
    store,        // into `destination`
    accumulate,   // added to `destination`
    sum_columns,  // `value` lies in the row-major indices of a column sum's recipe
    evaluate,     // choose_stores() decides whether it goes into its own storage
  };

  Kind kind = Kind::store;
  Place value{}, destination{};
};

/// What one kernel is to do. Its places are over `sizes`.
struct Job {
  Device device{};
  Shape sizes{};
  std::vector<Request> requests{};
  std::vector<Request> proposals{};  // optional extra requests, tried one by one

  void split(const Split& split);
  /// Splits an axis, and replaces the outer part with a copy of each request per index: one for each piece of a cat.
  void unroll(const Split& split);
  /// Appends axes along which no request varies, for a row reduction.
  void extend(const Shape& row);
};

/// Why a draft could not be finished, and what may help. At most one member is set.
struct Obstacle {
  std::optional<Split> split{}, unroll{};
  std::optional<Shape> extend{};
  Storage* compute_first = nullptr;

  explicit operator bool() const { return split || unroll || extend || compute_first != nullptr; }
};

class Draft {
 public:
  /// Notes that instruction `value` holds a storage's elements at this place.
  struct Visit {
    Place place;
    int value;
  };
  struct ColumnSum {
    Storage* storage;
    int instruction;
    Shape result_strides;
  };

  explicit Draft(const Job& job);

  /// Appends an instruction that reads or writes a place.
  int emit(Instruction instruction, const Place& place);
  bool has_row_reduction() const { return has_row_reduction_; }
  bool has_product() const { return has_product_; }

  Shape sizes;
  int rows_begin = 0, width_begin = -1;  // as in a Program; negative without reductions
  std::vector<Instruction> code;
  std::vector<Place> places;  // for each access
  std::vector<Visit> visits;  // inputs come before their readers
  std::vector<ColumnSum> column_sums;
  Obstacle obstacle;

 private:
  int emit(const Instruction& instruction);
  int value_at(const Place& place);
  int position_at(const Place& place);
  int value_of(const Source& source, const IndexMap& map);
  int evaluate(const Place& place, const Recipe& recipe);
  int evaluate_cat(const Recipe& recipe, IndexMap map);
  int evaluate_reduction(const Place& place, const Recipe& recipe, const IndexMap& map);
  void sum_columns(const Place& indices);
  std::optional<IndexMap> map_onto(const Place& place, const Recipe& recipe, const Place& layout);
  int blocked(const Obstacle& by);
  bool is_worth_repeating(const Place& place) const;

  std::size_t requests_;
  bool has_row_reduction_ = false, has_product_ = false, has_column_request_ = false;
  bool may_unroll_ = true, in_product_ = false;  // of the place that is being evaluated
  /// The intermediate with the most instructions so far. If the kernel grows too large, it gets a kernel of its own.
  Storage* largest_ = nullptr;
  std::size_t largest_size_ = 0;
  int depth_ = 0;
};

/// Where the trailing axes of stride 0 begin; the rank if there are none.
int repeats_from(const Shape& strides);
/// A recipe's row-major indices, as if they were a storage.
inline Place indices_of(const Recipe& recipe) { return {recipe.result.storage, i64, contiguous_strides(recipe.shape)}; }

}  // namespace retape::detail
