#include "reference/emulator/engine/provenance.h"

#include <utility>

namespace lanecheck::emulator::engine {

Provenance join_provenances(Provenance first, Provenance second) {
  if (first.kind > second.kind) std::swap(first, second);
  return first == second || first.kind <= Provenance::Kind::null ? second
                                                                 : Provenance{Provenance::Kind::mixed};
}

// Views of one buffer may start at the same address. Only those that cover the same bytes are equivalent.
Provenance classify_argument(Address value, const TensorMap& tensors) {
  for (const bool requires_start : {true, false}) {
    const MappedTensor* match = nullptr;
    for (const MappedTensor& tensor : tensors.list_tensors()) {
      if (requires_start ? tensor.address != value : tensor.find_contiguous_region(value).bytes == 0)
        continue;
      if (match != nullptr &&
          (match->address != tensor.address || match->element_bytes != tensor.element_bytes ||
           match->shape != tensor.shape || match->strides != tensor.strides))
        return {Provenance::Kind::mixed};
      if (match == nullptr || (tensor.is_writable && !match->is_writable)) match = &tensor;
    }
    if (match != nullptr) return {Provenance::Kind::pointer, match};
  }
  return {Provenance::Kind::unrelated};
}

}  // namespace lanecheck::emulator::engine
