// Random chains of views, broadcasts and ops, against a reference that knows nothing of strides or the tape.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <retape/ops/ops.hpp>

#include "support/tensors.hpp"
#include "support/test.hpp"

namespace retape::test {
namespace {

/// A value with its derivative along one direction.
struct Dual {
  double value = 0, slope = 0;

  Dual operator+(Dual other) const { return {value + other.value, slope + other.slope}; }
  Dual operator*(Dual other) const { return {value * other.value, value * other.slope + slope * other.value}; }
};

/// A dense row-major array.
struct Plain {
  Shape shape;
  std::vector<Dual> elements;

  Plain(const Shape& sizes, const std::function<Dual(Shape)>& element) : shape(sizes) {
    for (std::int64_t flat = 0; flat < shape.numel(); ++flat) {
      Shape index = shape;
      for (int axis = 0; axis < shape.rank(); ++axis)
        index[axis] = flat / shape.product(axis + 1, shape.rank()) % shape[axis];
      elements.push_back(element(index));
    }
  }

  /// Broadcasts.
  Dual operator[](const Shape& index) const {
    std::int64_t flat = 0;
    for (int axis = -shape.rank(); axis < 0; ++axis) flat = flat * shape[axis] + (shape[axis] == 1 ? 0 : index[axis]);
    return elements[flat];
  }
};

Shape with(Shape shape, int axis, std::int64_t value) {
  shape[axis] = value;
  return shape;
}

/// One computation, done both ways.
class Chain {
 public:
  explicit Chain(unsigned seed)
      : random_(seed), plain_(new_leaf({1 + pick(4), 1 + pick(6), 1 + pick(4)})), x_(leaves_[0]) {}

  void extend() {
    const Shape shape = plain_.shape;
    const int axis = pick(shape.rank());
    const int kind = pick(shape.numel() < 100 ? 12 : 8);  // the last ones grow the tensor
    if (kind == 0) transpose(axis, pick(shape.rank()));
    if (kind == 1) slice(axis, pick(shape[axis]), 1 + pick(2));
    if (kind == 2 || kind == 3) reshape();
    if (kind == 4) reduce(axis);
    if (kind == 5) rotate(axis, pick(shape[axis] + 1));
    if (kind == 6) combine(axis);
    if (kind == 7) {
      become("sin", sin(x_), shape, [&](const Shape& i) {
        return Dual{std::sin(plain_[i].value), std::cos(plain_[i].value) * plain_[i].slope};
      });
    }
    if (kind == 8 || kind == 9) expand();
    if (kind == 10) multiply(1 + pick(8));
    if (kind == 11) flip_and_add(axis);
  }

  /// The gradients are right if <dy, J t> = <J^T dy, t> for the random direction t.
  void check() {
    INFO("chain:" << history_);
    REQUIRE(x_.shape() == plain_.shape);
    std::vector<double> values, upstream;
    double forward = 0, backward = 0, size = 1;
    for (const Dual& element : plain_.elements) {
      values.push_back(element.value);
      forward += upstream.emplace_back(real()) * element.slope;
      size += std::abs(element.slope);
    }
    CHECK(close(x_, values, 1e-4));
    x_.backward(make(upstream, x_.shape()));
    for (std::size_t i = 0; i < leaves_.size(); ++i)
      backward = std::inner_product(directions_[i].begin(), directions_[i].end(),
                                    leaves_[i].grad().to_vector<double>().begin(), backward);
    CHECK(std::abs(forward - backward) < 1e-5 * size);
  }

 private:
  int pick(std::int64_t count) { return static_cast<int>(random_() % count); }
  double real() { return (pick(255) - 127) / 128.0; }

  Plain new_leaf(const Shape& shape) {
    std::vector<double> values;
    std::vector<double>& direction = directions_.emplace_back();
    Plain result(shape,
                 [&](const Shape&) { return Dual{values.emplace_back(real()), direction.emplace_back(real())}; });
    leaves_.push_back(rearranged(make(values, shape), kArrangements[pick(kArrangements.size())]).requires_grad_());
    return result;
  }

  void become(const std::string& op, const Tensor& result, const Shape& shape,
              const std::function<Dual(Shape)>& element) {
    history_ += " " + op + to_string(shape);
    plain_ = Plain(shape, element);
    x_ = result;
  }

  void transpose(int a, int b) {
    const auto swapped = [&](const Shape& list) { return with(with(list, a, list[b]), b, list[a]); };
    become("transpose", x_.transpose(a, b), swapped(plain_.shape), [&](const Shape& i) { return plain_[swapped(i)]; });
  }

  void slice(int axis, int start, int step) {
    become("slice", x_.slice(axis, start, INT64_MAX, step),
           with(plain_.shape, axis, (plain_.shape[axis] - start + step - 1) / step),
           [&](const Shape& i) { return plain_[with(i, axis, start + i[axis] * step)]; });
  }

  void reshape() {
    Shape shape;
    for (int more = pick(4); more > 0; --more) shape.push_back(std::gcd(x_.numel() / shape.numel(), 1 + pick(12)));
    shape.insert(pick(shape.rank() + 1), x_.numel() / shape.numel());
    std::size_t next = 0;
    become("reshape", x_.reshape(shape), shape, [&](const Shape&) { return plain_.elements[next++]; });
  }

  void expand() {
    Shape shape = plain_.shape;
    if (shape.rank() < 4) shape.insert(0, 1);
    if (const auto* one = std::ranges::find(shape, 1); one != shape.end())
      shape[static_cast<int>(one - shape.begin())] = 3;
    become("expand", x_.expand(shape), shape, [&](const Shape& i) { return plain_[i]; });
  }

  void reduce(int axis) {
    become("sum", sum(x_, axis, {.keepdim = true}), with(plain_.shape, axis, 1), [&](const Shape& i) {
      Dual total;
      for (int j = 0; j < plain_.shape[axis]; ++j) total = total + plain_[with(i, axis, j)];
      return total;
    });
  }

  void rotate(int axis, int by) {
    const std::int64_t size = plain_.shape[axis];
    const std::vector<Tensor> parts = x_.split({by, size - by}, axis);
    become("split+cat", cat({parts[1], parts[0]}, axis), plain_.shape,
           [&](const Shape& i) { return plain_[with(i, axis, (i[axis] + by) % size)]; });
  }

  void flip_and_add(int axis) {
    become("flip+add", flip(x_, {axis}) + x_, plain_.shape,
           [&](const Shape& i) { return plain_[with(i, axis, plain_.shape[axis] - 1 - i[axis])] + plain_[i]; });
  }

  void combine(int first_axis) {
    Shape shape;
    for (int axis = first_axis; axis < x_.rank(); ++axis) shape.push_back(pick(2) == 0 ? 1 : x_.size(axis));
    const Plain other = new_leaf(shape);
    become("mul+add", x_ * leaves_.back() + leaves_.back(), plain_.shape,
           [&](const Shape& i) { return plain_[i] * other[i] + other[i]; });
  }

  void multiply(int columns) {
    const Plain other = new_leaf({plain_.shape[-1], columns});
    become("matmul", matmul(x_, leaves_.back()), with(plain_.shape, -1, columns), [&](const Shape& i) {
      Dual total;
      for (int j = 0; j < plain_.shape[-1]; ++j) total = total + plain_[with(i, -1, j)] * other[{j, i[-1]}];
      return total;
    });
  }

  std::mt19937 random_;
  std::vector<Tensor> leaves_;
  std::vector<std::vector<double>> directions_;
  Plain plain_;
  Tensor x_;
  std::string history_;
};

TEST_CASE("random chains of views and ops", "[device]") {
  for (unsigned seed = 0; seed < 400; ++seed) {
    INFO("seed " << seed);
    Chain chain(seed);
    for (int link = 0; link < 8; ++link) chain.extend();
    chain.check();
  }
}

}  // namespace
}  // namespace retape::test
