#include "golden/files/golden_store.h"

#include "golden/files/atomic_file.h"
#include "golden/files/digest.h"
#include "golden/files/hdf5_writer.h"

namespace lanecheck {
namespace {

std::string compute_digest(const CaseFile& file, const Tensors& written) {
  std::map<std::string, std::string> inputs = file.generated_inputs;
  for (const auto& [name, tensor] : file.inputs) inputs[name] = lanecheck::compute_digest(tensor);
  return lanecheck::compute_digest(inputs, written);
}

// A separate function, so that the large inputs are freed before the file is written.
CaseFile make_golden_file(const Case& test_case, const Target& target) {
  const RecordedCall golden = RecordedCall::make_from_model(test_case, target);
  CaseFile file = golden.make_case_file(test_case);
  if (golden.validated_call->check_recipe_support(test_case.get_recipe()).has_value())
    file.attributes["recipe"] = test_case.get_recipe().name;
  file.attributes.insert(
      {{"digest", compute_digest(file, golden.written)}, {"model_build", std::string(model_build())}});
  return file;
}

}  // namespace

std::filesystem::path GoldenStore::get_path(const Case& test_case, const Target& target) const {
  return directory_ / fmt::format("{}-{:016x}.h5", test_case.generator->get_operator().name,
                                  test_case.get_golden_key(target));
}

std::string GoldenStore::write_golden(const Case& test_case, const Target& target) const {
  const CaseFile file = make_golden_file(test_case, target);
  // Unlike write_case_file(), this replaces a damaged file: the name is reserved for this golden.
  write_atomically(get_path(test_case, target), serialize_hdf5(file));
  return file.get_attribute("digest");
}

Golden GoldenStore::read_golden(const Case& test_case, const Target& target) const {
  const CaseFile file = read_case_file(get_path(test_case, target));
  require(file.get_attribute("case") == test_case.id && file.get_attribute("model_build") == model_build(),
          "the golden is stale");
  Golden golden{RecordedCall::make_from_file(file, &target), {}};
  golden.digest = compute_digest(file, golden.recorded_call.written);
  require(golden.digest == file.get_attribute("digest"), "the golden is damaged");
  return golden;
}

Golden GoldenStore::load_golden(const Case& test_case, const Target& target) const {
  try {
    return read_golden(test_case, target);
  } catch (const InvalidInputError&) {
    write_golden(test_case, target);
    return read_golden(test_case, target);
  }
}

}  // namespace lanecheck
