// The instruction forms that are compared with a GPU. This directory is C++20 without dependencies, so that
// the recorder builds with the compiler of any CUDA host.
#pragma once

#include <string>
#include <vector>

namespace lanecheck::scalar_tests {

// A form is PTX with placeholders: "<f32" reads the next input, and ">f32" writes the next output. Besides
// PTX's types there are three distributions of 32-bit inputs: count, bit_index and bit_offset.
std::vector<std::string> list_forms();

}  // namespace lanecheck::scalar_tests
