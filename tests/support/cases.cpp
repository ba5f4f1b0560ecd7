#include "support/cases.hpp"

#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>

namespace retape::test {
namespace {

std::vector<Case>& table() {
  static std::vector<Case> cases;
  return cases;
}

}  // namespace

Input normal(const Shape& shape, double deviation) {
  return {[=] { return randn(shape, {.dtype = f64}) * deviation; }};
}

Input uniform(const Shape& shape, double low, double high) {
  return {[=] { return low + rand(shape, {.dtype = f64}) * (high - low); }};
}

Input distinct(const Shape& shape) {
  return {[=] { return (randperm(256, {.dtype = f64}).slice(0, 0, shape.numel()).reshape(shape) - 127.5) / 64; }};
}

Input indices(const Shape& shape, std::int64_t limit) {
  return {[=] { return randint(0, limit, shape); }};
}

Input integers(const std::vector<std::int64_t>& values, const Shape& shape) {
  return {[=] { return tensor(values, shape); }};
}

Input reals(const std::vector<double>& values, const Shape& shape) {
  return {[=] { return tensor(values, shape); }};
}

Input mask(const Shape& shape, double share) {
  return {[=] { return rand(shape) < share; }};
}

Cases::Cases(std::initializer_list<Case> cases) { table().insert(table().end(), cases); }
const std::vector<Case>& all_cases() { return table(); }

}  // namespace retape::test
