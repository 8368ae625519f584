// Process-wide state around the HDF5 library.
#pragma once

#include <cstdint>
#include <string>

namespace lanecheck {

void initialize_hdf5();

// The library's description of the cause of its most recent error.
const std::string& get_hdf5_error();

// HDF5 loops forever on some damaged files. After this call, SIGPROF terminates the process once it has used
// a base amount of CPU time plus `extra_seconds`.
void restart_cpu_timer(uint64_t extra_seconds = 0);
void stop_cpu_timer();

}  // namespace lanecheck
