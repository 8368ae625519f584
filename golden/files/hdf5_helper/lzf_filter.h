#pragma once

#include <hdf5.h>

namespace lanecheck {

constexpr H5Z_filter_t kLzfFilter = 32000;

// Lets HDF5 read h5py's compression="lzf".
void register_lzf_filter();

}  // namespace lanecheck
