// The pointer argument from which a value derives.
#pragma once

#include "reference/emulator/core/tensor_map.h"

namespace lanecheck::emulator::engine {

// What a register may hold.
struct Provenance {
  enum class Kind : uint8_t {
    undefined,
    null,       // The literal 0, which may stand in for any pointer.
    unrelated,  // It derives from no pointer argument.
    pointer,
    mixed,
  };

  Kind kind = Kind::undefined;
  const MappedTensor* tensor = nullptr;

  bool operator==(const Provenance&) const = default;
};

Provenance join_provenances(Provenance first, Provenance second);
Provenance classify_argument(Address value, const TensorMap& tensors);

}  // namespace lanecheck::emulator::engine
