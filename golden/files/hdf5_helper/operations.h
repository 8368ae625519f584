#pragma once

#include <H5Cpp.h>

#include "golden/files/hdf5_channel.h"

namespace lanecheck {

// These throw InvalidInputError, or H5::Exception if the library fails outside a dataset.
Hdf5Description describe_file(const H5::H5File& file);
void send_dataset(const Hdf5Channel& channel, const H5::H5File& file, const Hdf5Dataset& description);

Hdf5Layout create_layout(const Hdf5Description& description);

}  // namespace lanecheck
