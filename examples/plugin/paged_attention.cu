// Decode attention over a paged f16 cache: a block per sequence and head, with an online softmax over tiles
// of keys. In each tile, a thread scores one key and then sums one channel of the values.
#include <cuda_fp16.h>
#include <lanecheck/plugin_helpers.h>

constexpr int kThreads = 256;  // Also the keys in a tile, and the largest head size.

struct Cache {
  const __half* data;  // (page, row, head, channel)
  int64_t stride[3];
};

struct DecodeArguments {
  const __half* query;
  __half* output;
  int64_t query_stride[2], output_stride[2];  // (sequence, head)
  Cache keys, values;
  const int* lengths;
  const int* table;
  int64_t table_stride;
  int head_dim, group, page_size, window;
  float scale;
};

__device__ const __half* get_row(const Cache& cache, int page, int row, int head) {
  return cache.data + page * cache.stride[0] + row * cache.stride[1] + head * cache.stride[2];
}

__device__ float compute_dot(const float* query, const __half* key, int head_dim) {
  float sum = 0;
  for (int i = 0; i < head_dim; i += 2) {
    const float2 pair = __half22float2(*reinterpret_cast<const __half2*>(key + i));
    sum = fmaf(query[i + 1], pair.y, fmaf(query[i], pair.x, sum));
  }
  return sum;
}

__device__ float reduce_block_maximum(float value) {
  __shared__ float partial[kThreads];
  partial[threadIdx.x] = value;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] = fmaxf(partial[threadIdx.x], partial[threadIdx.x + half]);
  }
  __syncthreads();
  return partial[0];
}

__global__ void __launch_bounds__(kThreads) decode(DecodeArguments arguments) {
  extern __shared__ float query[];
  __shared__ float weights[kThreads];
  __shared__ const __half* value_rows[kThreads];  // Null for a masked key.
  const int sequence = blockIdx.x;
  const int head = blockIdx.y;
  const int channel = threadIdx.x;
  const int length = arguments.lengths[sequence];

  if (channel < arguments.head_dim)
    query[channel] = __half2float(
        arguments.query[sequence * arguments.query_stride[0] + head * arguments.query_stride[1] + channel]);

  float maximum = -1e30f;
  float total = 0;
  float sum = 0;
  for (int tile = arguments.window > 0 ? max(length - arguments.window, 0) : 0; tile < length;
       tile += kThreads) {
    __syncthreads();
    const int position = tile + threadIdx.x;
    const int page = position < length
                         ? arguments.table[sequence * arguments.table_stride + position / arguments.page_size]
                         : -1;
    const int row = position % arguments.page_size;
    const float logit =
        page < 0
            ? -INFINITY
            : arguments.scale * compute_dot(query, get_row(arguments.keys, page, row, head / arguments.group),
                                            arguments.head_dim);
    const float new_maximum = fmaxf(maximum, reduce_block_maximum(logit));
    weights[threadIdx.x] = __expf(logit - new_maximum);
    value_rows[threadIdx.x] =
        page < 0 ? nullptr : get_row(arguments.values, page, row, head / arguments.group);
    __syncthreads();

    if (channel < arguments.head_dim) {
      const float rescale = __expf(maximum - new_maximum);
      total *= rescale;
      sum *= rescale;
      for (int i = 0; i < min(kThreads, length - tile); ++i) {
        if (value_rows[i] == nullptr) continue;
        total += weights[i];
        sum = fmaf(weights[i], __half2float(value_rows[i][channel]), sum);
      }
    }
    maximum = new_maximum;
  }
  if (channel < arguments.head_dim) {
    arguments.output[sequence * arguments.output_stride[0] + head * arguments.output_stride[1] + channel] =
        __float2half(total == 0 ? 0 : sum / total);
  }
}

// The rest is the plugin interface.

static lc_status plan(const lc_call* call, lc_answer* answer) {
  if (strcmp(call->op, "paged_attention") != 0) return lc_unsupported(answer, "only paged_attention");
  const lc_tensor* query = lc_input(call, "query");
  const lc_tensor* lengths = lc_input(call, "seq_lens");
  if (lengths == nullptr || query->rank != 3 || lc_input(call, "cumulative_sequence_length") != nullptr ||
      query->shape[2] > kThreads)
    return lc_unsupported(answer, "only one query per sequence, with seq_lens and nothing to append");
  if (query->dtype != LC_F16 || lc_input(call, "key_cache")->dtype != LC_F16 ||
      !lc_parameter_is(call, "layout", "flash"))
    return lc_unsupported(answer, "only f16, in the flash layout");
  if (lc_input(call, "head_sink") != nullptr || lc_input(call, "q_norm_weight") != nullptr ||
      lc_parameter(call, "softcap")->number > 0)
    return lc_unsupported(answer, "no sinks, QK-norm or softcap");
  if (lengths->dtype != LC_INT32 || lc_output(call, "lse") != nullptr)
    return lc_unsupported(answer, "only int32 indices, and no lse");
  // With no recipe declared, the result is checked against the operator's bound.
  return LC_OK;
}

static Cache make_cache(const lc_tensor* cache) {
  return {static_cast<const __half*>(cache->data), {cache->strides[0], cache->strides[1], cache->strides[2]}};
}

static lc_status launch(const lc_call* call, lc_answer* answer) {
  const lc_tensor* query = lc_input(call, "query");
  const lc_tensor* output = lc_output(call, "output");
  const lc_tensor* keys = lc_input(call, "key_cache");
  const lc_tensor* table = lc_input(call, "block_table");
  DecodeArguments arguments;
  arguments.query = static_cast<const __half*>(query->data);
  arguments.output = static_cast<__half*>(output->data);
  for (int axis = 0; axis < 2; ++axis) {
    arguments.query_stride[axis] = query->strides[axis];
    arguments.output_stride[axis] = output->strides[axis];
  }
  arguments.keys = make_cache(keys);
  arguments.values = make_cache(lc_input(call, "value_cache"));
  arguments.lengths = static_cast<const int*>(lc_input(call, "seq_lens")->data);
  arguments.table = static_cast<const int*>(table->data);
  arguments.table_stride = table->strides[0];
  arguments.head_dim = query->shape[2];
  arguments.group = query->shape[1] / keys->shape[2];
  arguments.page_size = keys->shape[1];
  arguments.window = lc_parameter(call, "local_window_size")->number;
  arguments.scale = lc_parameter(call, "scale")->number;

  const dim3 grid(query->shape[0], query->shape[1]);
  decode<<<grid, kThreads, arguments.head_dim * sizeof(float), static_cast<cudaStream_t>(call->stream)>>>(
      arguments);
  LC_SET(answer->kernel, "decode");
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan, launch)
