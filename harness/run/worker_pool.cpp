#include "harness/run/worker_pool.h"

#include <algorithm>
#include <future>

#include "reference/error.h"

namespace lanecheck {

WorkerPool::WorkerPool(std::unique_ptr<Worker> first)
    : options_(first->get_options()), device_(first->get_device()), ordinals_{options_.ordinal} {
  options_.backend = device_.backend;
  workers_.push_back(std::move(first));
}

void WorkerPool::start_workers(int thread_count) {
  // Each worker holds a context on its GPU, and more than a few are only time-sliced.
  constexpr int kMaxWorkersPerGpu = 6;
  for (int next_ordinal = options_.ordinal + 1;
       next_ordinal < device_.device_count && get_worker_count() < thread_count;) {
    std::vector<int> ordinals;
    while (next_ordinal < device_.device_count && get_worker_count() + std::ssize(ordinals) < thread_count)
      ordinals.push_back(next_ordinal++);
    std::ranges::copy(add_workers(ordinals), std::back_inserter(ordinals_));
  }

  const int worker_count =
      device_.is_emulated() ? thread_count : std::min(thread_count, kMaxWorkersPerGpu * get_gpu_count());
  std::vector<int> ordinals;
  for (int index = get_worker_count(); index < worker_count; ++index)
    ordinals.push_back(ordinals_[index % get_gpu_count()]);
  add_workers(ordinals);
}

std::vector<int> WorkerPool::add_workers(const std::vector<int>& ordinals) {
  std::vector<std::future<std::unique_ptr<Worker>>> pending;
  pending.reserve(ordinals.size());
  for (const int ordinal : ordinals)
    pending.push_back(std::async([this, ordinal] { return start_worker(ordinal); }));

  std::vector<int> added;
  for (size_t index = 0; index < ordinals.size(); ++index) {
    try {
      std::unique_ptr<Worker> worker = pending[index].get();
      if (worker->get_device().target != device_.target) continue;
      workers_.push_back(std::move(worker));
      added.push_back(ordinals[index]);
    } catch (const std::runtime_error& error) {
      start_errors_.emplace(ordinals[index], error.what());
    }
  }
  return added;
}

std::unique_ptr<Worker> WorkerPool::start_worker(int ordinal) const {
  // With less, the worker would skip or fail cases that the first one can run.
  constexpr int64_t kMinFreeBytes = 512 << 20;
  WorkerOptions options = options_;
  options.ordinal = ordinal;
  auto worker = std::make_unique<Worker>(std::move(options));
  const int64_t free_bytes = worker->get_device().memory_bytes;
  if (!device_.is_emulated() && free_bytes < kMinFreeBytes)
    throw EnvironmentError(fmt::format("only {} MiB are free", free_bytes >> 20));
  return worker;
}

}  // namespace lanecheck
