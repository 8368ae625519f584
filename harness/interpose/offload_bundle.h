// Extracts AMD code objects from the containers that clang embeds in HIP programs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "reference/targets/target.h"

namespace lanecheck::interpose {

// HIP passes an image without its size, so its headers determine how much of this view is read.
inline std::string_view make_unsized_view(const void* image) {
  return {static_cast<const char*>(image), INT32_MAX};  // NOLINT(bugprone-string-constructor)
}

// Both return an ELF file. They throw InvalidInputError, whose message says how to compile, if a bundle has
// none for `target`.

// `image` is a code object, or a bundle, which may be compressed.
std::string extract_code_object(std::string_view image, const Target& target);
// `wrapper` is the argument of __hipRegisterFatBinary.
std::string extract_registered_code_object(const void* wrapper, const Target& target);

}  // namespace lanecheck::interpose
