#pragma once

#include <functional>

#include "golden/files/hdf5_channel.h"

namespace lanecheck {

// Starts `operation` in a lanecheck-hdf5 process and lets `exchange_messages` complete it. That function may
// be called twice. Concurrent calls use different processes, and idle ones are reused. Throws
// ChannelClosedError if the process crashes or exceeds its CPU time limit.
void run_hdf5_operation(Hdf5Operation operation,
                        const std::function<void(const Hdf5Channel&)>& exchange_messages);

}  // namespace lanecheck
