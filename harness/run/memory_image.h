#pragma once

#include "golden/cases/launch_plan.h"
#include "harness/verdict/verdict.h"
#include "harness/worker/protocol.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {

// Finds the elements of one tensor in its buffer.
struct ElementLocator {
  const TensorSpec& spec;
  StridedLayout layout;

  int64_t get_byte_offset(int64_t index) const {
    return spec.offset + layout.get_offset(index) * get_element_bytes(spec.dtype);
  }
};

// The host copy of a case's device memory: the tensors, with a poison pattern in guard bands and gaps.
class MemoryImage {
 public:
  // `call` is the call before validation, whose element types the plugin receives.
  MemoryImage(const std::string& op, const Call& call, const ValidatedCall& validated_call,
              const LaunchPlan& plan, int64_t guard_bytes);

  const CallSpec& get_spec() const { return spec_; }
  int64_t get_guard_bytes() const { return guard_bytes_; }

  void add_workspace(int64_t bytes);
  // Extends the mirrored ranges to the resident elements of `inputs`, which have the call's shapes.
  void mirror_inputs(const Tensors& inputs);

  // Poisons everything, then stores the inputs.
  void write_inputs(std::byte* memory, const Tensors& inputs) const;
  // Sets each element that the call must write, and does not read, to the complement of `expected`.
  void poison_outputs(std::byte* memory, const Tensors& expected) const;
  // Reads the outputs and checks that all other memory is unchanged. Destroys the contents of `memory`.
  KernelOutputs collect_outputs(std::byte* memory) const;

  ElementLocator make_element_locator(const std::string& tensor, bool is_output) const;
  std::byte* get_element_address(std::byte* memory, const std::string& tensor, bool output,
                                 int64_t index) const;
  // Reads the input or output `name` with `strides` instead of its own.
  Tensor read_with_strides(std::byte* memory, const std::string& name, const Shape& strides) const;

  // The difference for a write at byte `offset` of `buffer`, outside its tensors.
  Difference describe_unexpected_write(const std::string& buffer, int64_t offset, int64_t words) const;

 private:
  TensorSpec place_tensor(const std::string& name, DType dtype, const Shape& shape, const LaunchPlan& plan);
  void mirror_elements(const TensorSpec& tensor, const std::vector<Range>& elements);
  void assign_offsets();
  std::byte* get_tensor_address(std::byte* memory, const TensorSpec& tensor) const;
  Tensor read_tensor(std::byte* memory, const TensorSpec& tensor, const Tensor& prototype) const;
  void erase_elements(std::byte* memory, const TensorSpec& tensor, const std::vector<Range>& elements) const;
  void extract_tensors(std::byte* memory, size_t buffer, KernelOutputs& outputs) const;
  void scan_for_unexpected_writes(const std::byte* memory, const BufferSpec& buffer,
                                  KernelOutputs& outputs) const;

  const ValidatedCall& validated_call_;
  int64_t guard_bytes_;
  std::set<std::string> overwritten_;  // inputs that an output overwrites
  std::set<std::string> in_place_;     // outputs that alias an input of another name
  CallSpec spec_;
};

}  // namespace lanecheck
