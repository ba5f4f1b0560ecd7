#pragma once

#include <retape/core/interfaces/primitives.hpp>

namespace retape::detail::gpu {

/// Each file of this folder defines a few of these.
class GpuPrimitives final : public Primitives {
 public:
  void fill(const View& out, Scalar value) override;
  void copy(const View& out, const View& in) override;
  void copy_each(const View& out, std::int64_t step, const View& in, std::span<void* const> sources) override;
  void unary(UnaryOp op, const View& out, const View& x) override;
  void unary_backward(UnaryOp op, const View& dx, const View& dy, const View& saved) override;
  void binary(BinaryOp op, const View& out, const Operand& a, const Operand& b) override;
  void compare(CompareOp op, const View& out, const View& a, const Operand& b) override;
  void where(const View& out, const View& condition, const Operand& a, const Operand& b) override;
  void arange(const View& out, Scalar start, Scalar step) override;
  void random(RandomKind kind, const View& out, RandomKey key, Scalar a, Scalar b) override;
  void dropout(const View& out, const View& x, RandomKey key, double p) override;
  void reduce(ReduceOp op, const View& out, const View& in, bool accumulate) override;
  void cumsum(const View& out, const View& in, bool reverse) override;
  void recur(const View& out, const View& factors, const View& terms, bool reverse) override;
  bool kth_smallest(const View& indices, const View& in, std::int64_t k) override;
  void topk(const View& values, const View& indices, const View& in, bool largest) override;
  void search(const View& places, const View& sorted, const View& values, bool right) override;
  void gather(const View& out, const View& source, const View& index, int axis) override;
  void scatter_add(const View& out, const View& source, const View& index, int axis) override;
  void scatter(std::initializer_list<Scattered> pairs, const View& index, int axis) override;
  void scatter_with(BinaryOp op, const View& out, const View& source, const View& index, int axis) override;
  void take_rows(const View& rows, const View& table, const View& ids) override;
  void add_rows(const View& table, const View& rows, const View& ids) override;
  bool holds(const View& condition, std::string_view message) override;
  void gemm(const GemmArgs& args) override;
};

}  // namespace retape::detail::gpu
