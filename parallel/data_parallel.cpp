#include <algorithm>
#include <map>
#include <retape/autograd/leaf.hpp>
#include <retape/core/check.hpp>
#include <retape/core/collectives.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/random.hpp>
#include <retape/core/raw.hpp>
#include <retape/nn/seed_mask.hpp>
#include <retape/parallel/data_parallel.hpp>

namespace retape::nn {
namespace {

using detail::fail;
using detail::ProcessGroup;
using detail::view;

constexpr std::size_t kBucketBytes = std::size_t{16} << 20;
/// Each gradient starts at a multiple of this many elements, since kernels are fastest on aligned memory.
constexpr std::int64_t kAlignment = 128;

/// Ranks that disagree about what they send would hang or mix up their gradients.
void check_same_model(ProcessGroup& group, const Module& model) {
  std::string layout;
  for (const auto& [name, tensor] : model.state_dict())
    layout += fmt::format("{} {} {} {} {}\n", name, tensor.shape(), tensor.dtype(), tensor.requires_grad(),
                          tensor.device().is_gpu());
  const std::size_t own = std::hash<std::string>{}(layout);
  std::vector<std::size_t> all(group.count());
  group.gather(all.data(), &own, sizeof own);
  if (std::ranges::count(all, own) != group.count())
    fail<ValueError>("the ranks' models differ in names, shapes, dtypes, frozen parameters or kind of device");
}

void start_from_rank_zero(ProcessGroup& group, const Module& model) {
  for (const auto& [name, tensor] : model.state_dict()) {
    const Tensor on_host = detail::raw_clone(tensor, {.dtype = tensor.dtype()});
    group.broadcast(view(on_host).data, on_host.numel() * size_of(on_host.dtype()));
    detail::raw_copy(tensor, on_host);
    detail::mark_written(tensor);
  }
  RandomState random = random_state();
  group.broadcast(&random, sizeof random);
  detail::seed_mask() = group.rank() * 0xD1B54A32D192ED03U;
  set_random_state({random.seed ^ detail::seed_mask(), random.draws});
}

struct Transport {
  std::unique_ptr<detail::DeviceReducer> on_device;  // null if gradients go through the host
  std::string description = "MPI";
};

/// Each device has one transport, which lives as long as the process.
const Transport& transport_for(ProcessGroup& group, Device device) {
  static std::map<std::string, Transport> known;
  const auto [found, is_new] = known.try_emplace(to_string(device));
  Transport& transport = found->second;
  if (!is_new || !device.is_gpu()) return transport;
  std::string why_not;
  transport.on_device = detail::start_device_reducer(group, device, why_not);
  transport.description = transport.on_device ? "NCCL" : "MPI, because " + why_not;
  return transport;
}

}  // namespace

/// The gradients, laid end to end in a few buffers, from the model's last parameter to its first.
class DataParallel::Buckets {
 public:
  Buckets(ProcessGroup& group, const Module& model) : group_(group) {
    check_same_model(group, model);
    const std::vector<Parameter> parameters = model.parameters();
    for (auto parameter = parameters.rbegin(); parameter != parameters.rend(); ++parameter) {
      if (parameter->requires_grad()) place(*parameter);
      else frozen_.push_back(*parameter);
    }
    if (members_.empty()) fail<ValueError>("no parameter requires a gradient");
    start_from_rank_zero(group, model);
    const Device device = members_.front().parameter.device();
    transport_ = &transport_for(group, device);
    for (Bucket& bucket : buckets_) {
      bucket.values = detail::raw_full({bucket.size}, 0, {bucket.dtype, device});
      const DType wide = detail::accumulator_dtype(bucket.dtype);
      if (!transport_->on_device)
        bucket.on_host =
            device.is_gpu() || wide != bucket.dtype ? empty({bucket.size}, {.dtype = wide}) : bucket.values;
    }
    for (Member& member : members_) move_gradient(member);
    for (Member& member : members_) detail::on_grad_ready(member.parameter, [this, &member] { on_ready(member); });
  }

  ~Buckets() {
    for (const Member& member : members_) detail::on_grad_ready(member.parameter, nullptr);
  }
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  const Transport& transport() const { return *transport_; }

  void backward(const Tensor& loss) {
    if (!transport_->on_device)
      detail::forbid_in_capture("gradients travel through MPI; ask DataParallel::can_capture()");
    check_unchanged();
    for (Bucket& bucket : buckets_) bucket.waiting = 0;
    for (Member& member : members_) {
      member.times_ready = 0;
      ++buckets_[member.bucket].waiting;
    }
    started_ = 0;
    try {
      const detail::ScopedValue armed(is_armed_, true);
      loss.backward();
    } catch (...) {
      // A capture cannot end while NCCL's stream is part of it. MPI is not waited for: the other ranks may never come.
      if (started_ > 0 && transport_->on_device) wait();
      throw;
    }

    const detail::OpScope scope("DataParallel");
    while (started_ < buckets_.size()) start_next();
    wait();
    for (const Bucket& bucket : buckets_) {
      if (!bucket.on_host.defined() || bucket.size == 0) continue;
      const detail::View sums = view(bucket.on_host);
      detail::primitives(bucket.on_host).binary(detail::BinaryOp::div, sums, {sums}, {.number = group_.count()});
      if (!bucket.on_host.is(bucket.values)) detail::raw_copy(bucket.values, bucket.on_host);
    }
    for (Member& member : members_) {
      // The optimizer cannot notice an unused parameter here, since averaging writes to every gradient.
      if (member.times_ready == 0)
        fail<AutogradError>("{} got no gradient on rank {}; the loss must use every parameter that is not frozen",
                            member.parameter.name, group_.rank());
      member.times_expected = member.times_ready;
    }
  }

 private:
  struct Bucket {
    DType dtype = f32;
    std::int64_t size = 0;
    Tensor values{};
    Tensor on_host{};  // what MPI sums
    int waiting = 0;
  };

  struct Member {
    Parameter parameter;
    std::size_t bucket = 0;
    std::int64_t offset = 0;
    Tensor grad{};
    /// `recompute` runs backward passes inside the main pass, so a gradient may be reported ready several times. It
    /// counts as final after as many reports as the previous step had. The first step has no such count, so it sends
    /// all buckets after backward has ended.
    int times_ready = 0;
    int times_expected = 0;
  };

  void place(const Parameter& parameter) {
    if (!members_.empty()) {
      const Parameter& first = members_.front().parameter;
      detail::check_same_device(parameter.name, parameter, first.name, first);
    }
    const std::int64_t size = (parameter.numel() + kAlignment - 1) / kAlignment * kAlignment;
    if (buckets_.empty() || buckets_.back().dtype != parameter.dtype() ||
        (buckets_.back().size + size) * size_of(parameter.dtype()) > kBucketBytes)
      buckets_.push_back({.dtype = parameter.dtype()});
    members_.push_back({.parameter = parameter, .bucket = buckets_.size() - 1, .offset = buckets_.back().size});
    buckets_.back().size += size;
  }

  void move_gradient(Member& member) const {
    const Shape& shape = member.parameter.shape();
    member.grad =
        detail::alias(buckets_[member.bucket].values, shape, detail::contiguous_strides(shape), member.offset);
    if (member.parameter.grad().defined()) detail::raw_copy(member.grad, member.parameter.grad());
    detail::set_grad(member.parameter, member.grad);
  }

  void check_unchanged() const {
    const auto refuse = [](const Parameter& parameter) {
      fail<ValueError>("DataParallel: {} was moved, frozen or unfrozen; build a new DataParallel", parameter.name);
    };
    for (const Member& member : members_)
      if (!member.parameter.requires_grad() || !member.parameter.grad().is(member.grad)) refuse(member.parameter);
    for (const Parameter& parameter : frozen_)
      if (parameter.requires_grad()) refuse(parameter);
  }

  void on_ready(Member& member) {
    if (!is_armed_) return;
    if (member.bucket < started_)
      fail<AutogradError>(
          "DataParallel: {} got a gradient after its bucket was sent; recompute the same parts in every step",
          member.parameter.name);
    if (++member.times_ready == member.times_expected) --buckets_[member.bucket].waiting;
    // All ranks must send in one order.
    while (started_ < buckets_.size() && buckets_[started_].waiting == 0) start_next();
    if (!transport_->on_device) group_.poll();
  }

  void start_next() {
    const Bucket& bucket = buckets_[started_];
    detail::mark_written(bucket.values);
    if (transport_->on_device) {
      transport_->on_device->start_mean(view(bucket.values));
    } else {
      if (!bucket.on_host.is(bucket.values)) detail::raw_copy(bucket.on_host, bucket.values);
      group_.start_sum(view(bucket.on_host));
    }
    ++started_;
  }

  void wait() const {
    if (transport_->on_device) transport_->on_device->wait();
    else group_.wait();
  }

  ProcessGroup& group_;
  const Transport* transport_ = nullptr;
  std::vector<Bucket> buckets_;
  std::vector<Member> members_;
  std::vector<Parameter> frozen_;
  std::size_t started_ = 0;
  bool is_armed_ = false;
};

DataParallel::DataParallel(Module& model) {
  const detail::OpScope scope("DataParallel");
  detail::forbid_in_capture("build it outside the step");
  if (ProcessGroup* group = detail::process_group()) buckets_ = std::make_unique<Buckets>(*group, model);
}

DataParallel::~DataParallel() = default;

void DataParallel::backward(const Tensor& loss) {
  if (buckets_) buckets_->backward(loss);
  else loss.backward();
}

bool DataParallel::can_capture() const { return !buckets_ || buckets_->transport().on_device != nullptr; }

std::string DataParallel::transport() const { return buckets_ ? buckets_->transport().description : ""; }

}  // namespace retape::nn
