#include <retape/core/check.hpp>
#include <retape/core/ordering.hpp>
#include <retape/nn/optimizer_state.hpp>
#include <retape/nn/weight_average.hpp>
#include <retape/ops/creation.hpp>
#include <retape/ops/elementwise.hpp>

namespace retape::nn {
namespace {

constexpr const char* kTotalName = "average_total_share";

}  // namespace

WeightAverage::WeightAverage(const Module& model, double decay)
    : Module({model.options().dtype, model.options().device}), decay_(decay) {
  const detail::OpScope scope("WeightAverage");
  detail::forbid_in_capture("build it outside the step");
  detail::check_range("decay", decay, 1);
  for (const auto& [name, tensor] : model.state_dict()) entries_.push_back({{tensor, name}, buffer(name, tensor)});
  total_share_ = buffer(kTotalName, zeros({}));
}

void WeightAverage::update() {
  const detail::OpScope scope("WeightAverage");
  const NoGrad no_grad;
  for (const auto& [source, average] : entries_) detail::check_same_device(source.name, source, "its average", average);
  total_share_.copy_(total_share_ * decay_ + (1 - decay_));
  const Tensor share = (1 - decay_) / total_share_;
  for (const auto& [source, average] : entries_) {
    if (source.requires_grad()) average.add_((source.to(average.dtype()) - average) * share);
    else average.copy_(source);
  }
}

void WeightAverage::copy_to(Module& model) const {
  StateDict state = state_dict();
  state.erase(kTotalName);
  model.load_state_dict(state);
}

}  // namespace retape::nn
