#pragma once

#include <functional>
#include <memory>
#include <retape/core/tensor.hpp>
#include <vector>

namespace retape {

/// A function of tensors that is replayed as one GPU graph. On the CPU it is simply called.
/// The first call with given shapes runs it as usual, the second records it, and later ones only replay, so its
/// host code stops running: pass whatever changes as an argument. Arguments are copied to the device.
class CapturedStep {
 public:
  using Function = std::function<Tensor(const std::vector<Tensor>&)>;

  CapturedStep(Device device, Function function);

  /// The result has no history, and is the caller's to keep.
  template <class... Tensors>
  Tensor operator()(const Tensors&... arguments) {
    return run({arguments...});
  }
  Tensor run(const std::vector<Tensor>& arguments);

 private:
  struct Recording;

  Device device_;
  Function function_;
  std::vector<std::shared_ptr<Recording>> recordings_;
};

namespace detail {
template <class F, class... Taken>
Tensor call_with(F& function, const std::vector<Tensor>& arguments, const Taken&... taken) {
  constexpr std::size_t kCount = sizeof...(Taken);
  if constexpr (!std::is_invocable_v<F&, const Taken&...>) {
    static_assert(kCount < 16, "a captured function takes only tensors");
    if (kCount == arguments.size()) throw ValueError("capture: the step was called with too few tensors");
    return call_with(function, arguments, taken..., arguments[kCount]);
  } else {
    if (kCount != arguments.size()) throw ValueError("capture: the step was called with too many tensors");
    if constexpr (std::is_void_v<std::invoke_result_t<F&, const Taken&...>>) {
      function(taken...);
      return {};
    } else {
      return function(taken...);
    }
  }
}
}  // namespace detail

/// Captures a function that takes tensors and returns a tensor or nothing.
template <class F>
CapturedStep capture(Device device, F function) {
  return {device, [function = std::move(function)](const std::vector<Tensor>& arguments) mutable {
            return detail::call_with(function, arguments);
          }};
}

}  // namespace retape
