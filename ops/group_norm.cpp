#include <cmath>
#include <retape/core/deferral.hpp>
#include <retape/core/interfaces/images.hpp>
#include <retape/ops/composing.hpp>
#include <retape/ops/group_norm.hpp>
#include <retape/ops/norm.hpp>
#include <retape/ops/reductions.hpp>

namespace retape {
namespace {

using namespace detail;

void check_per_channel(std::string_view name, const Tensor& vector, const Tensor& x) {
  if (!vector.defined()) return;
  check_same_device("input", x, name, vector);
  if (vector.dtype() != accumulator_dtype(x.dtype())) check_alike("input", x, name, vector);
  if (vector.shape() != Shape{x.size(1)})
    fail<ShapeError>("input {} has {} channels, but {} is {}", x.shape(), x.size(1), name, vector.shape());
}

/// Sees [batch, channels, ...] as [batch, groups, channels of a group, positions], or if the channels are innermost in
/// memory, as [batch, positions, groups, channels of a group].
struct Groups {
  Shape shape;
  std::int64_t count;
  bool channels_last;

  std::int64_t channels_each() const { return shape[1] / count; }
  std::int64_t positions() const { return shape.product(2, shape.rank()); }
  std::int64_t size() const { return channels_each() * positions(); }
  int position_axis() const { return channels_last ? 1 : 3; }
  int channel_axis() const { return channels_last ? 3 : 2; }

  Tensor split(const Tensor& x) const {
    const Tensor planes = x.reshape({shape[0], shape[1], positions()});
    return widened(channels_last ? planes.transpose(1, 2) : planes)
        .unflatten(channels_last ? 2 : 1, {count, channels_each()});
  }
  Tensor joined(const Tensor& y, DType dtype) const {
    return (channels_last ? y.to(dtype).flatten(2).transpose(1, 2) : y.to(dtype)).reshape(shape);
  }
  Tensor per_channel(const Tensor& vector) const {
    return widened(vector).reshape(channels_last ? Shape{count, channels_each()} : Shape{count, channels_each(), 1});
  }

  /// Whether a generated kernel holds a whole group in its registers.
  bool fits_registers(const Tensor& x) const {
    return fuses_on_gpu(x) && holds_row_of_runs(size(), channels_last ? channels_each() : size(), x.numel());
  }
  /// Each group's mean, from the sums of its channels.
  Tensor mean_of_sums(const Tensor& sums) const {
    const Tensor means = sum(sums, channel_axis(), {.keepdim = true}) / size();
    return sums.device().is_gpu() ? means : for_each_channel(means);
  }
  /// With a copy of its group's value for each channel, the CPU's loops run over all the channels instead of one
  /// group's.
  Tensor for_each_channel(const Tensor& values) const {
    Shape copies = values.shape();
    copies[channel_axis()] = channels_each();
    return values.expand(copies).contiguous();
  }
  Tensor channel_sums(const Tensor& x) const { return sum(x, position_axis(), {.keepdim = true}); }
  Tensor group_mean(const Tensor& x) const {
    if (channels_last && !fuses_on_gpu(x)) return mean_of_sums(channel_sums(x));
    return mean(x, {position_axis(), channel_axis()}, {.keepdim = true});
  }

  static bool fuses_on_gpu(const Tensor& x) { return x.device().is_gpu() && fuses_reductions(x); }
};

struct Statistics {
  Tensor mean, rstd;
};

Statistics statistics_in_two_passes(const Groups& groups, const Tensor& x, double eps) {
  const Tensor mean = groups.group_mean(x);
  return {mean, rsqrt(groups.group_mean(square(x - mean)) + eps)};
}

/// Takes both moments about each group's first element. If that lies k deviations from the mean, the variance has k^2
/// times f32's error, which a 16-bit result does not show.
Statistics statistics_in_one_pass(const Groups& groups, const Tensor& x, double eps) {
  const Tensor first = x.slice(groups.position_axis(), 0, 1).slice(groups.channel_axis(), 0, 1), deviation = x - first;
  const Tensor mean = first + groups.group_mean(deviation);
  return {mean, rsqrt(relu(groups.group_mean(square(deviation)) - square(mean - first)) + eps)};
}

/// For contiguous x: each group is a channel of batch norm, whose kernel finds both moments in one pass over memory.
Statistics statistics_as_batch_norm(const Groups& groups, const Tensor& x, double eps) {
  const std::int64_t count = groups.shape[0] * groups.count;
  const Tensor maps = empty({4, groups.shape[0], groups.count, 1, 1}, accumulator_options(x)),
               moments = empty({count, 2}, {f64, x.device()});
  backend(x).images().batch_norm({.x = view_as(x, {1, count, groups.size()}),
                                  .maps = view(maps),
                                  .statistics = view(moments).as<double>(),
                                  .training = true,
                                  .eps = eps});
  return {maps[0], maps[1]};
}

/// For the CPU. Fusing the small tensors too would take longer than computing them.
Statistics statistics_by_channel(const Groups& groups, const Tensor& x, double eps) {
  const Tensor mean = groups.group_mean(x),
               squares = in_few_passes(x, [&] { return groups.channel_sums(square(x - mean)); });
  return {mean, rsqrt(groups.mean_of_sums(squares) + eps)};
}

Tensor affine(const Groups& groups, const Tensor& normed, const Tensor& weight, const Tensor& bias, DType dtype) {
  const Tensor scaled = weight.defined() ? normed * groups.per_channel(weight) : normed;
  return groups.joined(bias.defined() ? scaled + groups.per_channel(bias) : scaled, dtype);
}

Tensor twin(const Groups& groups, const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  const Tensor values = groups.split(x);
  const auto [mean, rstd] = statistics_in_two_passes(groups, values, eps);
  return affine(groups, (values - mean) * rstd, weight, bias, x.dtype());
}

/// The saved tensors are x, the weight, and the statistics. Returns x's gradient.
Tensor backward_formula(Backward& step, const Groups& groups) {
  const Tensor &x = step.saved(0), &rstd = step.saved(3);
  const Tensor dy = groups.split(step.grad()), normed = (groups.split(x) - step.saved(2)) * rstd,
               weighted = dy * normed;
  const auto times_weight = [&](const Tensor& t) {
    return step.saved(1).defined() ? t * groups.per_channel(step.saved(1)) : t;
  };
  // dx needs the group means of dy and of dy * normed. They are reduced straight from the elements where fusion can do
  // that in a kernel that reads x and dy anyway. Otherwise they come from the per-channel sums that the weight's and
  // the bias's gradients need.
  const bool from_terms = groups.fits_registers(x) || (groups.channels_last && Groups::fuses_on_gpu(x));
  const bool by_channel = !from_terms || !groups.channels_last;
  const Tensor for_bias = by_channel ? groups.channel_sums(dy) : dy,
               for_weight = by_channel ? groups.channel_sums(weighted) : weighted;
  const auto mean_of = [&](const Tensor& terms, const Tensor& sums) {
    if (!from_terms) return groups.mean_of_sums(times_weight(sums));
    // The terms are scaled, not their sum, which would need a launch of its own.
    return sum(times_weight(terms) * (1 / static_cast<double>(groups.size())),
               {groups.position_axis(), groups.channel_axis()}, {.keepdim = true});
  };
  const Tensor dx = (times_weight(dy) - mean_of(dy, for_bias) - normed * mean_of(weighted, for_weight)) * rstd;
  give_summed(step, 1, for_weight.reshape({-1, x.size(1)}), {x.size(1)});
  give_summed(step, 2, for_bias.reshape({-1, x.size(1)}), {x.size(1)});
  return groups.joined(dx, x.dtype());
}

/// The same for the CPU, with all the arithmetic on small tensors done between the two passes over x.
Tensor backward_by_channel(Backward& step, const Groups& groups) {
  const Tensor &x = step.saved(0), &mean = step.saved(2), &rstd = step.saved(3), dy = groups.split(step.grad());
  const Tensor gain = step.saved(1).defined() ? rstd * groups.per_channel(step.saved(1)) : rstd;
  const Tensor for_bias = groups.channel_sums(dy);
  const Tensor for_weight = in_few_passes(x, [&] { return groups.channel_sums((groups.split(x) - mean) * dy); }) * rstd;
  const Tensor slope = groups.mean_of_sums(for_weight * gain) * rstd, offset = groups.mean_of_sums(for_bias * gain);
  give_summed(step, 1, for_weight.reshape({-1, x.size(1)}), {x.size(1)});
  give_summed(step, 2, for_bias.reshape({-1, x.size(1)}), {x.size(1)});
  return in_few_passes(x,
                       [&] { return groups.joined((mean - groups.split(x)) * slope - offset + dy * gain, x.dtype()); });
}

/// For fusion. Its backward takes two reductions in one pass, where the twin's takes three in two.
Tensor by_formula(const Groups& groups, const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  constexpr std::int64_t kLongRun = 32;
  Statistics statistics;
  Tensor y;
  if (const NoGrad no_grad; x.device().is_gpu()) {
    const Tensor values = groups.split(x);
    const bool in_one_pass = size_of(x.dtype()) == 2 && Groups::fuses_on_gpu(x) && !groups.fits_registers(x);
    statistics = (in_one_pass ? statistics_in_one_pass : statistics_in_two_passes)(groups, values, eps);
    // With rstd as the first factor, fusion asks for it first, and that kernel finds the mean on its way.
    y = affine(groups, statistics.rstd * (values - statistics.mean), weight, bias, x.dtype());
  } else {
    const bool has_runs = x.is_contiguous() && !is_pending(x) && groups.size() >= kLongRun;
    statistics =
        has_runs ? statistics_as_batch_norm(groups, x, eps) : statistics_by_channel(groups, groups.split(x), eps);
    statistics.mean = groups.for_each_channel(statistics.mean);
    const Tensor gain = weight.defined() ? statistics.rstd * groups.per_channel(weight) : statistics.rstd;
    view(gain);
    y = in_few_passes(x,
                      [&] { return affine(groups, (groups.split(x) - statistics.mean) * gain, {}, bias, x.dtype()); });
  }
  record(
      "group_norm", {x, weight, bias}, {y}, {x, weight, statistics.mean, statistics.rstd},
      [groups, eps](Backward& step) {
        if (step.creates_graph()) {
          return step.differentiate({step.saved(0), step.saved(1), {}}, [&](const std::vector<Tensor>& in) {
            return std::vector{twin(groups, in[0], in[1], in[2], eps)};
          });
        }
        step.give(0, (step.grad().device().is_gpu() ? backward_formula : backward_by_channel)(step, groups));
      },
      kAnyOrder);
  return y;
}

Tensor normalized_groups(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias, double eps,
                         bool naive) {
  if (autocasting()) return autocast(Cast::wide, normalized_groups, x, groups, weight, bias, eps, naive);
  const OpScope scope("group_norm");
  check_floating("input", x);
  if (x.rank() < 2) fail<ShapeError>("input {} must be [batch, channels, ...]", x.shape());
  const std::int64_t batch = x.size(0), channels = x.size(1), positions = x.shape().product(2, x.rank());
  if (groups < 1 || channels % groups != 0)
    fail<ShapeError>("the {} channels of {} do not divide into {} groups", channels, x.shape(), groups);
  if (channels * positions == 0) fail<ShapeError>("input {} has nothing to normalise over", x.shape());
  if (!std::isfinite(eps) || eps < 0) fail<ValueError>("eps must be finite and not negative, but is {}", eps);
  check_per_channel("weight", weight, x);
  check_per_channel("bias", bias, x);

  const bool channels_last = channels > 1 && positions > 1 && x.reshape({batch, channels, positions}).strides()[1] == 1;
  const Groups parts{x.shape(), groups, channels_last};
  if (naive || batch == 0) return twin(parts, x, weight, bias, eps);
  if (channels_last || Groups::fuses_on_gpu(x) || pays_to_fuse(x)) return by_formula(parts, x, weight, bias, eps);
  const Tensor values = parts.split(x);
  return affine(parts, layer_norm(values.flatten(2), {}, {}, {.eps = eps}).reshape(values.shape()), weight, bias,
                x.dtype());
}

}  // namespace

Tensor adl_barrier::group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                               const GroupNormOptions& options) {
  return normalized_groups(x, groups, weight, bias, options.eps, modes().naive);
}

Tensor naive::group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                         const GroupNormOptions& options) {
  return normalized_groups(x, groups, weight, bias, options.eps, true);
}

Tensor adl_barrier::instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                  const GroupNormOptions& options) {
  const OpScope scope("instance_norm");
  if (x.rank() < 3 || x.shape().product(2, x.rank()) < 2)
    fail<ShapeError>("input {} must be [batch, channels, ...], with more than one element in each channel", x.shape());
  return group_norm(x, x.size(1), weight, bias, options);
}

}  // namespace retape
