#include "harness/run/memory_image.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "harness/verdict/compare.h"
#include "harness/worker/channel.h"
#include "reference/tensor/public_view.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

constexpr int64_t kAlignment = 256;
// A smaller gap is cheaper to copy than to fill and scan on the device.
constexpr int64_t kMaxMirroredGapBytes = 1 << 20;

int64_t align_up(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// NaN in f16, bf16 and f32, so an out-of-bounds read changes the result. The pattern differs per buffer, so
// that a copy from one guard band into another is detected.
uint16_t get_poison_pattern(size_t buffer) { return static_cast<uint16_t>(0x7f81 + 2 * buffer); }

// `memory + begin` may be odd; the pattern stays aligned to even offsets.
void fill_with_poison(std::byte* memory, Range bytes, uint16_t poison) {
  if (bytes.begin % 2 != 0 && bytes.size() > 0) memory[bytes.begin++] = static_cast<std::byte>(poison >> 8);
  if (bytes.end % 2 != 0 && bytes.size() > 0) memory[--bytes.end] = static_cast<std::byte>(poison);
  std::fill_n(reinterpret_cast<uint16_t*>(memory + bytes.begin), bytes.size() / 2, poison);
}

StridedLayout get_layout(const TensorSpec& tensor) { return {tensor.shape, tensor.strides}; }

std::vector<Range> get_all_elements(const TensorSpec& tensor) { return {{0, count_elements(tensor.shape)}}; }

const TensorSpec& find_tensor(const std::vector<TensorSpec>& tensors, const std::string& name) {
  return *std::ranges::find(tensors, name, &TensorSpec::name);
}

}  // namespace

MemoryImage::MemoryImage(const std::string& op, const Call& call, const ValidatedCall& validated_call,
                         const LaunchPlan& plan, int64_t guard_bytes)
    : validated_call_(validated_call), guard_bytes_(align_up(guard_bytes)) {
  spec_.op = op;
  spec_.params = validated_call.get_params();
  for (const auto& [key, value] : plan.launch_options) spec_.params[key] = value;
  for (const auto& [name, tensor] : call.inputs)
    spec_.inputs.push_back(place_tensor(name, tensor.get_dtype(), tensor.get_shape(), plan));

  for (const Output& output : validated_call.get_outputs()) {
    if (plan.aliases.contains(output.name)) {
      overwritten_.insert(plan.aliases.at(output.name));
      in_place_.insert(output.name);
      spec_.outputs.emplace_back(find_tensor(spec_.inputs, plan.aliases.at(output.name))).name = output.name;
    } else if (output.kind == Output::Kind::out_of_place) {
      spec_.outputs.push_back(place_tensor(output.name, output.dtype, output.shape, plan));
      mirror_elements(spec_.outputs.back(), get_all_elements(spec_.outputs.back()));
    } else {
      overwritten_.insert(output.name);
      spec_.outputs.push_back(find_tensor(spec_.inputs, output.name));
    }
  }
  mirror_inputs(call.inputs);
}

TensorSpec MemoryImage::place_tensor(const std::string& name, DType dtype, const Shape& shape,
                                     const LaunchPlan& plan) {
  const TensorPlacement placement = plan.placements.contains(name)
                                        ? plan.placements.at(name)
                                        : TensorPlacement{name, 0, make_dense_strides(shape)};
  const size_t index =
      std::ranges::find(spec_.buffers, placement.buffer, &BufferSpec::name) - spec_.buffers.begin();
  if (index == spec_.buffers.size())
    spec_.buffers.push_back({placement.buffer, 0, kAlignment, get_poison_pattern(index), {}});
  TensorSpec tensor{name,  dtype,
                    shape, placement.strides,
                    index, guard_bytes_ + placement.offset * get_element_bytes(dtype)};
  int64_t& size = spec_.buffers[index].size;
  size = std::max(size, align_up(tensor.offset + get_layout(tensor).get_extent() * get_element_bytes(dtype) +
                                 guard_bytes_));
  return tensor;
}

void MemoryImage::mirror_elements(const TensorSpec& tensor, const std::vector<Range>& elements) {
  const StridedLayout layout = get_layout(tensor);
  const int64_t element_bytes = get_element_bytes(tensor.dtype);
  for (const Range& range : elements) {
    if (range.size() == 0) continue;
    const int64_t begin = tensor.offset + layout.get_offset(range.begin) * element_bytes;
    const int64_t end = tensor.offset + (layout.get_offset(range.end - 1) + 1) * element_bytes;
    spec_.buffers[tensor.buffer].mirrored.push_back(
        {(begin - guard_bytes_) / kAlignment * kAlignment, align_up(end + guard_bytes_)});
  }
}

void MemoryImage::assign_offsets() {
  int64_t offset = 0;
  for (BufferSpec& buffer : spec_.buffers) {
    buffer.offset = std::exchange(offset, offset + buffer.size);
    buffer.mirrored.insert(buffer.mirrored.end(), {{0, kAlignment}, {buffer.size - kAlignment, buffer.size}});
    std::vector<Range> ranges = merge_ranges(buffer.mirrored);
    for (size_t i = 1; i < ranges.size(); ++i) {
      if (ranges[i].begin - ranges[i - 1].end <= kMaxMirroredGapBytes) ranges[i - 1].end = ranges[i].begin;
    }
    buffer.mirrored = merge_ranges(ranges);
  }
}

void MemoryImage::add_workspace(int64_t bytes) {
  if (bytes == 0) return;
  spec_.workspace = {place_tensor("workspace", DType::uint8, {bytes}, {})};
  mirror_elements(spec_.workspace.front(), {{0, bytes}});
  assign_offsets();
}

void MemoryImage::mirror_inputs(const Tensors& inputs) {
  for (const TensorSpec& tensor : spec_.inputs)
    mirror_elements(tensor, inputs.at(tensor.name).get_resident_ranges());
  assign_offsets();
}

std::byte* MemoryImage::get_tensor_address(std::byte* memory, const TensorSpec& tensor) const {
  return memory + spec_.buffers[tensor.buffer].offset + tensor.offset;
}

ElementLocator MemoryImage::make_element_locator(const std::string& tensor, bool is_output) const {
  const TensorSpec& spec = find_tensor(is_output ? spec_.outputs : spec_.inputs, tensor);
  return {spec, get_layout(spec)};
}

std::byte* MemoryImage::get_element_address(std::byte* memory, const std::string& tensor, bool output,
                                            int64_t index) const {
  const ElementLocator locator = make_element_locator(tensor, output);
  return memory + spec_.buffers[locator.spec.buffer].offset + locator.get_byte_offset(index);
}

void MemoryImage::write_inputs(std::byte* memory, const Tensors& inputs) const {
  for (const BufferSpec& buffer : spec_.buffers) {
    for (const Range& range : buffer.mirrored) fill_with_poison(memory + buffer.offset, range, buffer.poison);
  }
  for (const TensorSpec& tensor : spec_.inputs)
    get_layout(tensor).store_tensor(inputs.at(tensor.name), get_tensor_address(memory, tensor));
}

void MemoryImage::poison_outputs(std::byte* memory, const Tensors& expected) const {
  for (const Output& output : validated_call_.get_outputs()) {
    if (output.kind == Output::Kind::in_place || in_place_.contains(output.name)) continue;
    const TensorSpec& tensor = find_tensor(spec_.outputs, output.name);
    const StridedLayout layout = get_layout(tensor);
    const Tensor values = view_with_public_dtype(expected.at(output.name));
    const int64_t packing = output.dtype == DType::e2m1 ? 2 : 1;  // codes per element of `values`
    std::byte* start = get_tensor_address(memory, tensor);
    const int64_t element_bytes = values.get_element_size();
    // The complement of a NaN is not a NaN, so it cannot match an expected one.
    output.written.for_each_run([&](int64_t compact_index, int64_t first, int64_t count) {
      layout.for_each_run(
          {first / packing, (first + count) / packing}, [&](int64_t index, int64_t offset, int64_t length) {
            const std::byte* source = values.get_address(compact_index / packing + index - first / packing);
            std::transform(source, source + length * element_bytes, start + offset * element_bytes,
                           std::bit_not());
          });
    });
  }
}

Tensor MemoryImage::read_tensor(std::byte* memory, const TensorSpec& tensor, const Tensor& prototype) const {
  const StridedLayout layout = get_layout(tensor);
  if (layout.is_dense()) return prototype.view_memory(get_tensor_address(memory, tensor));
  Tensor copy = prototype.make_zeros_like(prototype.get_dtype());
  layout.load_tensor(get_tensor_address(memory, tensor), view_with_public_dtype(copy));
  return copy;
}

Tensor MemoryImage::read_with_strides(std::byte* memory, const std::string& name,
                                      const Shape& strides) const {
  const bool is_input = validated_call_.get_inputs().contains(name);
  const TensorSpec& tensor = find_tensor(is_input ? spec_.inputs : spec_.outputs, name);
  Tensor copy = is_input ? validated_call_.get_inputs().at(name).make_zeros_like(
                               validated_call_.get_inputs().at(name).get_dtype())
                         : Tensor(tensor.dtype, tensor.shape);
  StridedLayout(tensor.shape, strides).load_tensor(get_tensor_address(memory, tensor), copy);
  return copy;
}

void MemoryImage::erase_elements(std::byte* memory, const TensorSpec& tensor,
                                 const std::vector<Range>& elements) const {
  const BufferSpec& buffer = spec_.buffers[tensor.buffer];
  const StridedLayout layout = get_layout(tensor);
  const int64_t element_bytes = get_element_bytes(tensor.dtype);
  for (const Range& range : elements) {
    layout.for_each_run(range, [&](int64_t, int64_t offset, int64_t count) {
      fill_with_poison(
          memory + buffer.offset,
          {tensor.offset + offset * element_bytes, tensor.offset + (offset + count) * element_bytes},
          buffer.poison);
    });
  }
}

KernelOutputs MemoryImage::collect_outputs(std::byte* memory) const {
  KernelOutputs outputs;
  for (size_t index = 0; index < spec_.buffers.size(); ++index) {
    const BufferSpec& buffer = spec_.buffers[index];
    extract_tensors(memory, index, outputs);
    scan_for_unexpected_writes(memory, buffer, outputs);
    discard_pages(memory + buffer.offset, buffer.size);
  }
  return outputs;
}

void MemoryImage::extract_tensors(std::byte* memory, size_t buffer, KernelOutputs& outputs) const {
  for (const Output& output : validated_call_.get_outputs()) {
    const TensorSpec& tensor = find_tensor(spec_.outputs, output.name);
    if (tensor.buffer != buffer) continue;
    if (output.kind == Output::Kind::out_of_place) {
      const Tensor full_tensor(output.dtype, output.shape);
      get_layout(tensor).load_tensor(get_tensor_address(memory, tensor), full_tensor);
      outputs.add_output(validated_call_, output, full_tensor);
      erase_elements(memory, tensor, full_tensor.get_resident_ranges());
    } else {
      outputs.add_output(validated_call_, output,
                         read_tensor(memory, tensor, validated_call_.get_inputs().at(output.name)));
    }
  }
  for (const TensorSpec& tensor : spec_.inputs) {
    if (tensor.buffer != buffer) continue;
    const Tensor& before = validated_call_.get_inputs().at(tensor.name);
    if (!overwritten_.contains(tensor.name))
      outputs.add_unexpected_write(
          compare_unwritten_elements(tensor.name, read_tensor(memory, tensor, before), before, nullptr));
    erase_elements(memory, tensor, view_with_public_dtype(before).get_resident_ranges());
  }
  for (const TensorSpec& tensor : spec_.workspace) {
    if (tensor.buffer == buffer) erase_elements(memory, tensor, get_all_elements(tensor));
  }
}

// The tensors have been erased, so any word that is not poison was written outside them.
void MemoryImage::scan_for_unexpected_writes(const std::byte* memory, const BufferSpec& buffer,
                                             KernelOutputs& outputs) const {
  const auto* words = reinterpret_cast<const uint16_t*>(memory + buffer.offset);
  const auto is_changed = [&](uint16_t word) { return word != buffer.poison; };
  for (const Range& range : buffer.mirrored) {
    const uint16_t* begin = words + range.begin / 2;
    const uint16_t* end = words + range.end / 2;
    if (!is_changed(*begin) && std::memcmp(begin, begin + 1, range.size() - 2) == 0) continue;
    const uint16_t* first = std::find_if(begin, end, is_changed);
    outputs.add_unexpected_write(
        describe_unexpected_write(buffer.name, 2 * (first - words), std::count_if(first, end, is_changed)));
  }
}

Difference MemoryImage::describe_unexpected_write(const std::string& buffer, int64_t offset,
                                                  int64_t words) const {
  return {buffer,
          fmt::format("16-bit words changed in a guard band, gap or unused page, the first at byte {} from "
                      "the tensor's buffer",
                      offset - guard_bytes_),
          words};
}

}  // namespace lanecheck
