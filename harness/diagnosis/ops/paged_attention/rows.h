#pragma once

#include <Eigen/Core>

#include "harness/diagnosis/hypothesis_tester.h"
#include "reference/ops/paged_attention/cache_rows.h"

// Attention in approximate arithmetic, one row at a time, so that a hypothesis can change any step of it.
namespace lanecheck::diagnosis::attention {

using FloatMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Eigen::ArrayXd;

// One KV head of a sequence, dequantised. It has a row for each position of the sequence's pages.
struct KeyBlock {
  FloatMatrix keys;
  FloatMatrix values;
};

// One head of one token. Its arrays have an element for each row of `block`, visible or not.
struct Row {
  int64_t token;
  int64_t head;
  const Sequence* sequence;
  std::shared_ptr<const KeyBlock> block;
  Eigen::VectorXf query;
  ArrayXd dots;
  ArrayXd bias;  // added to the capped logit; −∞ where unmapped
  Range visible;
  double scale;
  double softcap;
  double sink;
  int64_t channel_count;  // of the output that mix_values() computes

  void set_query(const Eigen::VectorXf& new_query) {
    dots = (block->keys * (query = new_query)).cast<double>();
  }
  ArrayXd compute_logits() const;
  double compute_log_sum() const;
  ArrayXd compute_weights() const;
  ArrayXd mix_values(const ArrayXd& weights) const;
  ArrayXd compute_output() const { return mix_values(compute_weights()); }
};

using AttentionEdit = std::function<void(Attention&)>;
using Decoder = std::function<float(float code)>;

// Loads the rows of a call whose caches already hold the new tokens.
class RowLoader {
 public:
  explicit RowLoader(Attention attention, const AttentionEdit& edit = {}, Decoder key_decoder = {},
                     Decoder value_decoder = {});

  // By default, with the head's own KV head.
  Row load_row(int64_t token, int64_t head, int64_t kv_head = -1);

 private:
  FloatMatrix read_rows(const KvCache& cache, const Decoder& decoder, const Sequence& sequence,
                        int64_t kv_head) const;

  Attention attention_;
  Decoder key_decoder_;
  Decoder value_decoder_;
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<const KeyBlock>> blocks_;  // by sequence and KV head
};

struct ObservedRow : Row {
  ArrayXd actual;
  ArrayXd expected;
  double independence;  // a row with few significant keys has few degrees of freedom
};

// The output of a row if a hypothesis is true.
using RowModel = std::function<ArrayXd(Row)>;

// Tests models on a sample of the wrong rows, so a fault need not reach every row.
struct RowTester {
  RowTester(HypothesisTester& hypothesis_tester, const FailingSlice& failing_slice);

  // A prediction of NaN alone counts only if the hypothesis has an `undefined_reason`.
  void test_model(Hypothesis hypothesis, const RowModel& model);
  // For a fault that changes the row's fields.
  void test_change(const Hypothesis& hypothesis, const std::function<void(Row&)>& change_row);
  // The rows that have finite values, by token.
  std::map<int64_t, std::vector<const ObservedRow*>> group_by_token() const;
  // Some row indices, right or wrong, at most as many as `rows` can have.
  std::vector<int64_t> sample_all_rows(int64_t max_count) const;
  // A large call ends the search at the first method that finds a cause.
  bool needs_search() const { return !rows.empty() && !(is_large && selector.has_candidate()); }

  HypothesisTester& tester;
  const FailingSlice& slice;
  Attention attention;  // with the caches after the call, and the block table's unused entries
  RowLoader loader;
  int64_t max_row_count;
  bool is_large;
  std::vector<ObservedRow> rows;
  double relative_error = 0;  // RMS, in `rows`
  ModelSelector selector;
};

const Attention& get_attention(const ValidatedCall& validated_call);
const Sequence& find_sequence(const Attention& attention, int64_t token);
ApproximateModel make_approximate_model(const ValidatedCall& validated_call);
ArrayXd round_array(DType dtype, const ArrayXd& values);

// masked-value-leak, empty-sequence-output, empty-split-merged, and intermediates that leave their range.
void test_nonfinite_rows(RowTester& tester);
// Which keys the softmax runs over.
void test_key_sets(RowTester& tester);
// The logits, the denominator, and how tiles and splits are combined.
void test_softmax(RowTester& tester);
// The scale, type, layout, page and head with which the caches are read.
void test_cache_reads(RowTester& tester);
// Sums that are accumulated in 16 bits.
void test_accumulators(RowTester& tester);
// Arithmetic that a call can declare. Each is named only if simulating it reproduces the error.
void test_declarable_arithmetic(RowTester& tester);

}  // namespace lanecheck::diagnosis::attention
