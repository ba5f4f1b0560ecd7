#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <retape/core/check.hpp>
#include <retape/nn/parallel.hpp>
#include <retape/nn/process_group.hpp>

namespace retape {
namespace detail {
namespace {

ProcessGroup* start_under_launcher() {
  // Set by Open MPI, by MPICH and its relatives, and by Slurm.
  constexpr std::array kLauncherVariables{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"};
  if (std::ranges::none_of(kLauncherVariables, [](const char* name) { return std::getenv(name) != nullptr; }))
    return nullptr;

  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&start_under_launcher), &library);
  const std::filesystem::path path = std::filesystem::path(library.dli_fname).replace_filename("libretape_mpi.so");
  if (!std::filesystem::exists(path))
    fail<DeviceError>(
        "an MPI launcher started this program, but retape was built without MPI; install it (libopenmpi-dev) and build "
        "again");
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);  // MPI's own plugins need its symbols
  void* const start = module != nullptr ? dlsym(module, "retape_start_mpi") : nullptr;
  if (start == nullptr) fail<DeviceError>("cannot load MPI: {}", dlerror());
  ProcessGroup& group = reinterpret_cast<decltype(&retape_start_mpi)>(start)();
  // Under another MPI's launcher each process would take itself for the only one.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"})
    if (const char* count = std::getenv(name); count != nullptr && count != std::to_string(group.count()))
      fail<DeviceError>("the launcher started {} ranks, but MPI sees {}; use the mpirun that retape was built with",
                        count, group.count());
  return &group;
}

}  // namespace

ProcessGroup* process_group() {
  static ProcessGroup* const group = start_under_launcher();
  return group;
}

std::uint64_t& seed_mask() {
  thread_local std::uint64_t mask = 0;
  return mask;
}

}  // namespace detail

namespace nn::ranks {

using detail::process_group;

int index() { return process_group() != nullptr ? process_group()->rank() : 0; }

int count() { return process_group() != nullptr ? process_group()->count() : 1; }

Device device(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return Device::cpu();
  const int number = process_group() != nullptr ? process_group()->local_rank() % std::max(Device::count(kind), 1) : 0;
  return kind == DeviceKind::cuda ? Device::cuda(number) : Device::hip(number);
}

Tensor share(const Tensor& batch) {
  const detail::OpScope scope("ranks::share");
  const std::int64_t size = batch.size(0) / count();
  if (size * count() != batch.size(0))
    detail::fail<ShapeError>("a batch of {} does not divide among {} ranks", batch.size(0), count());
  return batch.slice(0, size * index(), size * (index() + 1));
}

double sum(double value) {
  detail::forbid_in_capture("ranks::sum runs on the host");
  if (process_group() == nullptr) return value;
  std::vector<double> values(count());
  process_group()->gather(values.data(), &value, sizeof value);
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace nn::ranks
}  // namespace retape
