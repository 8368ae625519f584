#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "harness/run/worker.h"

namespace lanecheck {

// A worker for each thread, spread over every available GPU that has the first worker's architecture.
class WorkerPool {
 public:
  explicit WorkerPool(std::unique_ptr<Worker> first);

  // Grows the pool toward `thread_count` workers. A worker that fails to start is skipped, as on a GPU
  // in exclusive-process mode or with no free memory.
  void start_workers(int thread_count);

  int get_worker_count() const { return static_cast<int>(workers_.size()); }
  int get_gpu_count() const { return static_cast<int>(ordinals_.size()); }
  const DeviceInfo& get_device() const { return device_; }
  Worker& get_worker(int thread) { return *workers_.at(thread); }

  // By GPU ordinal, the error of a worker that failed to start.
  const std::map<int, std::string>& get_start_errors() const { return start_errors_; }

 private:
  // Starts a worker on each GPU of `ordinals` concurrently. Returns the ordinals of those that were added.
  std::vector<int> add_workers(const std::vector<int>& ordinals);
  std::unique_ptr<Worker> start_worker(int ordinal) const;

  WorkerOptions options_;
  DeviceInfo device_;
  std::vector<int> ordinals_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::map<int, std::string> start_errors_;
};

}  // namespace lanecheck
