/* The C interface between the lanecheck harness and kernels. See docs/plugins.md.
 *
 * A plugin is a shared library that exports lanecheck_plugin(). A backend (cuda, hip, emu) is a plugin
 * that also exports lanecheck_runtime(), through which the harness manages device memory. */
#ifndef LANECHECK_PLUGIN_H
#define LANECHECK_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LC_VERSION 1
#define LC_MAX_RANK 6
#define LC_EXPORT __attribute__((visibility("default")))

typedef enum lc_dtype {
  LC_F16,
  LC_BF16,
  LC_F32,
  LC_E4M3FN,
  LC_E5M2,
  LC_E4M3FNUZ,
  LC_E5M2FNUZ,
  LC_INT8,
  LC_UINT8,
  LC_INT32,
  LC_INT64
} lc_dtype;

typedef enum lc_status { LC_OK, LC_UNSUPPORTED, LC_FAILED } lc_status;

typedef struct lc_tensor {
  const char* name;
  void* data; /* Device memory. In plan(), an address with the right alignment that must not be read. */
  lc_dtype dtype;
  int32_t rank;
  int64_t shape[LC_MAX_RANK];
  int64_t strides[LC_MAX_RANK]; /* In elements. */
} lc_tensor;

typedef struct lc_param {
  const char* name;
  const char* text; /* NULL for a number. */
  double number;
} lc_param;

typedef struct lc_device {
  char name[256];
  char target[32]; /* Such as "sm90" or "gfx942". */
  int32_t wave_size;
  int32_t multiprocessors;
  int64_t shared_memory_bytes; /* The opt-in limit per block. */
  int64_t memory_bytes;        /* Available for tensors. */
  lc_dtype e4m3;               /* The format of an FP8 cache of type uint8. */
  int32_t ordinal;             /* The index of this GPU. The harness sets it before open(). */
  int32_t device_count;
} lc_device;

/* An output that updates an input, such as a cache, is in both lists with one address. */
typedef struct lc_call {
  const char* op;
  const lc_tensor* inputs;
  int32_t input_count;
  const lc_tensor* outputs;
  int32_t output_count;
  const lc_param* params;
  int32_t param_count;
  const lc_device* device;
  void* workspace; /* As many bytes as plan() requested, with arbitrary contents. */
  void* stream;
} lc_call;

/* Zeroed before each call. */
typedef struct lc_answer {
  char kernel[64];   /* launch(): the kernel that was launched. */
  char recipe[64];   /* plan(): the recipe that the result must match. If empty, recipes are searched. */
  char message[512]; /* Why the call is unsupported, why it failed, or why this kernel was chosen. */
  int64_t workspace_bytes; /* plan() */
} lc_answer;

typedef struct lc_plugin {
  int32_t version;     /* LC_VERSION */
  const char* backend; /* "cuda", "hip" or "emu" */
  lc_status (*plan)(const lc_call* call, lc_answer* answer);
  /* Enqueues on call->stream. It may run under graph capture, so it must not synchronise. */
  lc_status (*launch)(const lc_call* call, lc_answer* answer);
} lc_plugin;

LC_EXPORT const lc_plugin* lanecheck_plugin(void);

/* Settings that only the emulator takes. */
typedef struct lc_emulation {
  uint64_t schedule_seed;  /* Chooses the order of blocks and lanes. */
  int32_t log_lanes;       /* Log what the lanes of each launch's first block exchange. */
  const lc_tensor* inputs; /* With `outputs`, all that a traced kernel may access. */
  int32_t input_count;
  const lc_tensor* outputs; /* The workspace included. */
  int32_t output_count;
  const char* question; /* JSON: the element whose backward slice is reported, or empty. */
} lc_emulation;

/* A function that returns const char* returns NULL on success, or a message valid until the next call.
 * There is one stream and one graph. */
typedef struct lc_runtime {
  int32_t version;
  /* `target` is for the emulator. With no device or driver, and only then, the failure begins "no usable". */
  const char* (*open)(const char* target, lc_device* device, void** stream);
  const char* (*allocate)(int64_t bytes, void** address); /* Aligned to 256 bytes or more. */
  const char* (*release)(void* address);
  const char* (*upload)(void* device, const void* host, int64_t bytes);
  const char* (*download)(void* host, const void* device, int64_t bytes);
  /* For ranges too large to mirror on the host; address and size are multiples of 256. scan() gives the
   * offset of the first 16-bit word that is not `pattern`, or -1. The emulator leaves them unmapped. */
  const char* (*fill)(void* device, int64_t bytes, uint16_t pattern);
  const char* (*scan)(const void* device, int64_t bytes, uint16_t pattern, int64_t* first_change);
  const char* (*synchronize)(void); /* Also reports a failed launch. */
  const char* (*begin_capture)(void);
  const char* (*end_capture)(void);       /* Replaces the graph. */
  const char* (*replay)(double* seconds); /* Runs the graph to its end, and times it. */
  /* Enqueues a copy-only kernel, the bandwidth baseline of benchmarks: it reads `read_bytes` from `source`
   * and writes `write_bytes` to `destination`. Both are multiples of 16. */
  const char* (*stream_bytes)(const void* source, int64_t read_bytes, void* destination, int64_t write_bytes);

  /* NULL on real devices. */
  void (*emulate)(const lc_emulation* settings);
  /* JSON: the findings and the lane log since emulate(). */
  const char* (*lane_report)(void);
} lc_runtime;

LC_EXPORT const lc_runtime* lanecheck_runtime(void);

#ifdef __cplusplus
}
#endif

#endif
