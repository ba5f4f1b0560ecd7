#include <omp.h>

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <retape/core/check.hpp>
#include <retape/core/formulas/philox.hpp>
#include <retape/core/ordering.hpp>
#include <retape/core/random.hpp>
#include <retape/nn/loader.hpp>
#include <thread>

namespace retape::nn {
namespace {

constexpr int kMaxThreads = 256;

std::uint64_t seed_from(const detail::RandomKey& key, std::int64_t index) {
  const auto words = key.block(index);
  return std::uint64_t{words[0]} << 32 | words[1];
}

}  // namespace

struct Loader::State {
  struct Outcome {
    std::vector<Tensor> batch;
    std::exception_ptr error;
  };

  ~State() {
    {
      const std::lock_guard lock(mutex);
      stopping = true;
    }
    changed.notify_all();
    for (std::thread& worker : workers) worker.join();
  }

  /// Worker k of n prepares the batches first + k, first + k + n and so on. It starts a batch only once next() has
  /// taken its previous batch, which bounds the memory.
  void work(std::int64_t number, int threads) {
    omp_set_num_threads(1);  // a team of OpenMP threads for each worker would take the cores from the training step
    for (; number < count; number += threads) {
      Outcome outcome;
      try {
        const NoGrad no_grad;
        set_random_state({.seed = seed_from({.seed = seed}, number)});
        outcome.batch = prepare(number);
      } catch (...) {
        outcome.error = std::current_exception();
      }
      std::unique_lock lock(mutex);
      ready.emplace(number, std::move(outcome));
      changed.notify_all();
      changed.wait(lock, [&] { return stopping || next > number; });
      if (stopping) return;
    }
  }

  Prepare prepare;
  std::int64_t count = 0;
  std::uint64_t seed = 0;
  std::vector<std::thread> workers;

  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  std::map<std::int64_t, Outcome> ready;
  std::int64_t next = 0;
  bool stopping = false;
};

Loader::Loader(std::int64_t count, Prepare prepare, const LoaderOptions& options) : state_(std::make_unique<State>()) {
  const detail::OpScope scope("Loader");
  detail::forbid_in_capture("a Loader runs on the host; pass its batches as arguments of the step");
  if (!prepare) detail::fail<ValueError>("the function that prepares a batch is empty");
  if (options.first < 0 || options.first > count)
    detail::fail<ValueError>("first is {}, but must be from 0 to the count of {}", options.first, count);
  if (options.threads < 1 || options.threads > kMaxThreads)
    detail::fail<ValueError>("threads is {}, but must be from 1 to {}", options.threads, kMaxThreads);
  state_->prepare = std::move(prepare);
  state_->count = count;
  state_->next = options.first;
  state_->seed = options.seed ? *options.seed : seed_from(detail::next_random_key(), 0);
  for (int k = 0; k < options.threads; ++k)
    state_->workers.emplace_back(&State::work, state_.get(), options.first + k, options.threads);
}

Loader::~Loader() = default;

bool Loader::done() const { return state_->next == state_->count; }

std::vector<Tensor> Loader::next() {
  detail::forbid_in_capture("a Loader runs on the host; pass its batches as arguments of the step");
  if (done()) detail::fail<IndexError>("Loader: all {} batches have been taken", state_->count);
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return state_->ready.contains(state_->next); });
  State::Outcome outcome = std::move(state_->ready.extract(state_->next++).mapped());
  lock.unlock();
  state_->changed.notify_all();
  if (outcome.error) std::rethrow_exception(outcome.error);
  return std::move(outcome.batch);
}

}  // namespace retape::nn
