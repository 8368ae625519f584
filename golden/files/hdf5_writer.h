#pragma once

#include "golden/files/case_file.h"

namespace lanecheck {

// The bytes of an HDF5 case file. It is built in memory, so that a full disk fails outside the HDF5 library.
std::string serialize_hdf5(const CaseFile& contents);

}  // namespace lanecheck
