#include "golden/files/hdf5_helper/library.h"

#include <hdf5.h>
#include <sys/time.h>

#include "golden/files/hdf5_helper/lzf_filter.h"

namespace lanecheck {
namespace {

std::string last_hdf5_error;

// Replaces the printing of the error stack, which the next call into the library would clear.
herr_t record_error(hid_t stack, void* /*data*/) {
  const H5E_walk2_t record_innermost = [](unsigned depth, const H5E_error2_t* error, void* /*data*/) {
    if (depth == 0 && error->desc != nullptr) last_hdf5_error = error->desc;
    return 0;
  };
  return H5Ewalk2(stack, H5E_WALK_UPWARD, record_innermost, nullptr);
}

void set_cpu_timer(uint64_t seconds) {
  const itimerval timer{{}, {static_cast<time_t>(seconds), 0}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace

void initialize_hdf5() {
  H5Eset_auto2(H5E_DEFAULT, record_error, nullptr);
  // A filter plugin would load a second, shared copy of the library.
  H5PLset_loading_state(0);
  register_lzf_filter();
}

const std::string& get_hdf5_error() { return last_hdf5_error; }

void restart_cpu_timer(uint64_t extra_seconds) {
  constexpr uint64_t kBaseSeconds = 3;
  set_cpu_timer(kBaseSeconds + extra_seconds);
}

void stop_cpu_timer() { set_cpu_timer(0); }

}  // namespace lanecheck
