// retape's kernels on PyTorch's memory. Nothing here checks an argument: retape/_operators.py does that, allocates the
// results, and passes the layouts that core/interfaces/ asks for.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <retape/core/backend.hpp>
#include <retape/core/guest.hpp>
#include <retape/core/interfaces/attention.hpp>
#include <retape/core/interfaces/rows.hpp>
#include <retape/core/modes.hpp>
#include <string>
#include <vector>

namespace nb = nanobind;
using namespace retape;
using namespace retape::detail;

namespace {

using TorchTensor = nb::handle;

void* address(TorchTensor x) { return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(x.attr("data_ptr")())); }

Shape to_shape(nb::handle sizes) {
  Shape shape;
  for (const nb::handle size : sizes) shape.push_back(nb::cast<std::int64_t>(size));
  return shape;
}

/// One call into a kernel, on PyTorch's stream and with scratch from PyTorch's allocator.
class Call {
 public:
  Call(const std::string& device, std::uintptr_t stream, nb::callable allocate, nb::dict dtypes)
      : device_(Device::parse(device)), stream_(stream), allocate_(std::move(allocate)), dtypes_(std::move(dtypes)) {}

  /// None is an absent view.
  View view(TorchTensor x) const {
    if (x.is_none()) return {};
    return {address(x), parse_dtype(nb::cast<std::string>(dtypes_[x.attr("dtype")])), to_shape(x.attr("shape")),
            to_shape(x.attr("stride")())};
  }

  /// Other Python threads may run meanwhile.
  template <class Launch>
  void run(const Launch& launch) const {
    std::vector<nb::object> scratch;  // PyTorch reuses freed memory only for later work on the same stream
    const Guest host{device_, reinterpret_cast<void*>(stream_), [&](std::size_t bytes) {
                       const nb::gil_scoped_acquire python;
                       return address(scratch.emplace_back(allocate_(std::max<std::size_t>(bytes, 1))));
                     }};
    // The CPU has no streams or graphs, and PyTorch aligns its memory less than retape's CPU kernels expect of scratch.
    const ScopedValue<const Guest*> scope(guest(), device_.is_gpu() ? &host : nullptr);
    const nb::gil_scoped_release others;
    launch(backend(device_));
  }

 private:
  Device device_;
  std::uintptr_t stream_;
  nb::callable allocate_;
  nb::dict dtypes_;
};

void softmax(const Call& call, TorchTensor y, TorchTensor x) {
  call.run([y = call.view(y), x = call.view(x)](Backend& backend) { backend.rows().softmax(y, x, false); });
}

void softmax_backward(const Call& call, TorchTensor dx, TorchTensor dy, TorchTensor y) {
  call.run([dx = call.view(dx), dy = call.view(dy), y = call.view(y)](Backend& backend) {
    backend.rows().softmax_backward(dx, dy, y, false);
  });
}

/// The tensors are x, weight, bias, mean and rstd. Without a mean it is RMSNorm.
NormArgs norm_args(const Call& call, const nb::tuple& tensors, double eps) {
  const auto at = [&](int i) { return call.view(tensors[i]); };
  return {.x = at(0), .weight = at(1), .bias = at(2), .mean = at(3), .rstd = at(4), .centered = !!at(3), .eps = eps};
}

void norm(const Call& call, const nb::tuple& tensors, double eps, TorchTensor y) {
  call.run([args = norm_args(call, tensors, eps), y = call.view(y)](Backend& backend) {
    backend.rows().norm(y, args, {}, {});
  });
}

/// The gradients are dy, dx, dweight and dbias.
void norm_backward(const Call& call, const nb::tuple& tensors, const nb::tuple& gradients) {
  const auto at = [&](int i) { return call.view(gradients[i]); };
  const NormGradients sinks{.dy = at(0), .dx = at(1), .dweight = {at(2)}, .dbias = {at(3)}};
  call.run([&, args = norm_args(call, tensors, 0)](Backend& backend) { backend.rows().norm_backward(args, sinks); });
}

/// The tensors are logits, target, losses, dlogits, upstream and factor.
void cross_entropy(const Call& call, const nb::tuple& tensors, std::int64_t ignore_index, double smoothing,
                   bool presumed_unit) {
  const auto at = [&](int i) { return call.view(tensors[i]); };
  const CrossEntropyArgs args{.logits = at(0),
                              .target = at(1),
                              .ignore_index = ignore_index,
                              .smoothing = smoothing,
                              .losses = at(2),
                              .dlogits = at(3),
                              .factor = at(5),
                              .upstream = at(4),
                              .presumed_unit = presumed_unit};
  call.run([&](Backend& backend) { backend.rows().cross_entropy(args); });
}

void mean_factor(const Call& call, TorchTensor factor, TorchTensor target, std::int64_t ignore_index) {
  call.run([=, factor = call.view(factor), target = call.view(target)](Backend& backend) {
    backend.rows().mean_factor(factor, target, ignore_index);
  });
}

View with_unit_last_stride(View x) {
  x.strides[3] = 1;  // an axis of size one may have any stride
  return x;
}

/// The tensors are q, k, v, out, bias, mask, lse, shift and the random words of dropout.
AttentionArgs attention_args(const Call& call, const nb::tuple& tensors, double scale, bool causal, double dropout) {
  const auto at = [&](int i) { return i < 4 ? with_unit_last_stride(call.view(tensors[i])) : call.view(tensors[i]); };
  AttentionArgs args{
      .q = at(0), .k = at(1), .v = at(2), .out = at(3), .bias = at(4), .mask = at(5), .lse = at(6), .shift = at(7)};
  args.scale = scale;
  args.visibility = {.batch = args.q.shape[0],
                     .queries = args.q.shape[2],
                     .keys = args.k.shape[2],
                     .causal = causal,
                     .top_left = causal};
  if (const auto* words = at(8).as<const std::uint32_t>()) {
    args.dropout = {.query_words = words,
                    .key_words = words + args.q.shape.product(0, 3),
                    .threshold = static_cast<std::int32_t>(std::min(dropout * 0x1p32 - 0x1p31, 0x1p31 - 1)),
                    .scale = dropout < 1 ? 1 / (1 - dropout) : 0};
  }
  return args;
}

void attention(const Call& call, const nb::tuple& tensors, double scale, bool causal, double dropout) {
  const AttentionArgs args = attention_args(call, tensors, scale, causal, dropout);
  call.run([&](Backend& backend) { backend.attention().forward(args); });
}

/// The gradients are dout, dq, dk, dv and dbias.
void attention_backward(const Call& call, const nb::tuple& tensors, double scale, bool causal, double dropout,
                        const nb::tuple& gradients, bool deterministic) {
  const AttentionArgs args = attention_args(call, tensors, scale, causal, dropout);
  const auto at = [&](int i) { return with_unit_last_stride(call.view(gradients[i])); };
  const AttentionGradients sinks{.dout = at(0),
                                 .dq = at(1),
                                 .dk = at(2),
                                 .dv = at(3),
                                 .dbias = call.view(gradients[4]),
                                 .deterministic = deterministic};
  call.run([&](Backend& backend) { backend.attention().backward(args, sinks); });
}

}  // namespace

NB_MODULE(_kernels, module) {
  module.attr("max_head_size") = kMaxHeadSize;
  module.def("last_kernel", [] { return std::string(last_kernel()); });
  nb::class_<Call>(module, "Call")
      .def(nb::init<const std::string&, std::uintptr_t, nb::callable, nb::dict>())
      .def("softmax", softmax)
      .def("softmax_backward", softmax_backward)
      .def("norm", norm)
      .def("norm_backward", norm_backward)
      .def("cross_entropy", cross_entropy)
      .def("mean_factor", mean_factor)
      .def("attention", attention)
      .def("attention_backward", attention_backward);
}
