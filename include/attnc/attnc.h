/* attnc's stable C interface. See docs/c-api.md.
 *
 * Every function is thread-safe. Later releases may append fields to the structs that start with
 * `size`: zero-initialize the struct, set `size` to its sizeof, then set the fields you need. */
#ifndef ATTNC_ATTNC_H
#define ATTNC_ATTNC_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define ATTNC_API __attribute__((visibility("default")))

/* DLPack's type code for 8-bit booleans. Its header calls this kDLBool from release 0.8 on. */
#define ATTNC_DL_BOOL 6

/* Tensors are (batch, heads, length, dim). Batch, or batch and heads, may be omitted. */
#define ATTNC_MAX_RANK 4

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attnc_status {
  ATTNC_OK = 0,
  ATTNC_INVALID_INPUT = 1, /* The spec or the tensors are invalid. */
  ATTNC_UNSUPPORTED = 2,   /* They are valid, but not supported on this target. */
  ATTNC_SYSTEM_ERROR = 3,  /* A missing library or device, out of memory, or a driver error. */
  ATTNC_INTERNAL_ERROR = 4 /* An internal error in attnc. */
} attnc_status;

/* Returns the calling thread's last error message. Valid until that thread's next error. */
ATTNC_API const char* attnc_last_error(void);

/* Returns the version, such as "0.1.0". */
ATTNC_API const char* attnc_version(void);

/* A parsed spec. It is immutable, so threads may share it. */
typedef struct attnc_spec attnc_spec;

/* `json` is an object with the keys of docs/spec.md, all optional. Compiles nothing. */
ATTNC_API attnc_status attnc_spec_create(const char* json, attnc_spec** spec);
ATTNC_API void attnc_spec_destroy(attnc_spec* spec);

/* ATTNC_OK, or ATTNC_UNSUPPORTED with the reason in attnc_last_error(). Compiles nothing.
 * `target` is "cpu", "cuda", "cuda:N" or an architecture such as "sm_90a". */
ATTNC_API attnc_status attnc_supports(const attnc_spec* spec, const char* target);
ATTNC_API attnc_status attnc_supports_backward(const attnc_spec* spec, const char* target);
ATTNC_API attnc_status attnc_supports_jvp(const attnc_spec* spec, const char* target);

/* The RNG state that determines the dropout mask. The struct's layout is fixed. */
typedef struct attnc_random_state {
  uint64_t seed;
  uint64_t offset;
  /* Set both or neither. They point to memory on the tensors' device and are read when the kernel
   * runs, so replays of a graph can differ. The state is then (*seed_at, *offset_at + offset). */
  const uint64_t* seed_at;
  const uint64_t* offset_at;
} attnc_random_state;

/* A tensor that `score` or `keep` indexes, or one of those below. The layout is fixed.
 *
 *   sinks                   (heads), floating   an extra logit in each row's softmax denominator
 *   kv_lens                 (batch), i32        the key count of each sequence
 *   q_offsets, kv_offsets   (batch + 1), i32    each packed sequence's start, then the last end
 *   page_table              (batch, any), i32   each sequence's pages, along k's and v's first dim
 */
typedef struct attnc_named_tensor {
  const char* name;
  const DLTensor* tensor;
} attnc_named_tensor;

typedef struct attnc_forward_args {
  size_t size;
  const DLTensor* q;    /* (batch, heads, q_len, head_dim) */
  const DLTensor* k;    /* (batch, kv_heads, kv_len, head_dim) */
  const DLTensor* v;    /* (batch, kv_heads, kv_len, v_head_dim) */
  const DLTensor* mask; /* Optional. Broadcasts from the right to (batch, heads, q_len, kv_len). */
  const DLTensor* out;  /* (batch, heads, q_len, v_head_dim), with any strides. Written. */
  void* stream;         /* A CUstream or cudaStream_t. Null is the default stream. */
  /* The rest are optional. */
  const DLTensor* lse;              /* (batch, heads, q_len), with any strides. Written. */
  const DLTensor* statistics;       /* For the backward; see ATTNC_STATISTICS. Written. */
  const attnc_random_state* random; /* If null, the spec's seed, or else a random one. */
  attnc_random_state* random_used;  /* For the backward. Written. */
  const attnc_named_tensor* tensors;
  size_t tensor_count;
  /* On the tensors' device, 16-byte aligned; need not be initialized. If it is null and its size is
   * 0, attnc allocates the workspace. */
  void* workspace;
  int64_t workspace_bytes;
} attnc_forward_args;

typedef struct attnc_layout {
  size_t size;
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[ATTNC_MAX_RANK];
  int64_t strides[ATTNC_MAX_RANK]; /* In elements. */
  int64_t bytes;
} attnc_layout;

/* Checks the inputs and describes the output to allocate: dense, in q's dimension order.
 * Ignores `args->out` and all data pointers. */
ATTNC_API attnc_status attnc_output_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                           attnc_layout* layout);

/* The output tensors of a call. */
typedef enum attnc_result {
  ATTNC_OUT = 0,
  ATTNC_LSE = 1,        /* f32, or f64 for f64. */
  ATTNC_STATISTICS = 2, /* Opaque. Must have exactly this layout and be 16-byte aligned. */
  ATTNC_D_Q = 3,        /* A gradient has its input's shape, dtype and dimension order. */
  ATTNC_D_K = 4,
  ATTNC_D_V = 5,
  ATTNC_D_MASK = 6
} attnc_result;

/* Like attnc_output_layout, for any result. */
ATTNC_API attnc_status attnc_result_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                           attnc_result result, attnc_layout* layout);

/* Likewise, for the gradient of "q", "k", "v", "mask" or one of `args->tensors`. */
ATTNC_API attnc_status attnc_gradient_layout(const attnc_spec* spec, const attnc_forward_args* args,
                                             const char* input, attnc_layout* layout);

/* Computes attention on the tensors' device, compiling a kernel on a cache miss. On the CPU it
 * returns when `out` is written. On a GPU it returns once the work is queued on `stream`. */
ATTNC_API attnc_status attnc_forward(const attnc_spec* spec, const attnc_forward_args* args);

typedef struct attnc_backward_args {
  size_t size;
  /* The inputs and outputs of the forward call. */
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* mask;
  const DLTensor* out;
  const DLTensor* statistics;
  const attnc_random_state* random; /* Needed with dropout, unless the spec has a seed. */
  const DLTensor* d_out;            /* Like out, with any strides. */
  const DLTensor* d_lse;            /* Optional. Like lse, with any strides. */
  /* Each is optional and has its input's shape and dtype, with any strides. Overwritten. */
  const DLTensor* d_q;
  const DLTensor* d_k;
  const DLTensor* d_v;
  const DLTensor* d_mask; /* Only for an additive mask. */
  void* workspace;        /* As in the forward. */
  int64_t workspace_bytes;
  void* stream;
  const attnc_named_tensor* tensors; /* The same as in the forward call. */
  size_t tensor_count;
  /* Gradients of floating-point `tensors`, by name. Dense and row-major. Overwritten. */
  const attnc_named_tensor* gradients;
  size_t gradient_count;
} attnc_backward_args;

/* The forward-mode derivative. A tangent that is omitted is zero. */
typedef struct attnc_jvp_args {
  size_t size;
  /* The inputs and outputs of the forward call. */
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* mask;
  const attnc_named_tensor* tensors;
  size_t tensor_count;
  const DLTensor* out;
  const DLTensor* statistics;
  const attnc_random_state* random; /* Needed with dropout, unless the spec has a seed. */
  /* Each has its input's shape and dtype, with any strides. */
  const DLTensor* t_q;
  const DLTensor* t_k;
  const DLTensor* t_v;
  const DLTensor* t_mask; /* Only for an additive mask. */
  /* Tangents of floating-point `tensors`, by name. Dense and row-major. */
  const attnc_named_tensor* tangents;
  size_t tangent_count;
  const DLTensor* t_out; /* Like out, with any strides. Written. */
  const DLTensor* t_lse; /* Optional. Like lse, with any strides. Written. */
  void* workspace;       /* As in the forward. */
  int64_t workspace_bytes;
  void* stream;
} attnc_jvp_args;

/* Queries the workspace size of attnc_backward for `args` at the current thread count. May compile
 * a kernel. Data pointers are inspected only for alignment, so they may be null. */
ATTNC_API attnc_status attnc_workspace_bytes(const attnc_spec* spec,
                                             const attnc_backward_args* args, int64_t* bytes);
/* The same for attnc_forward and attnc_jvp. */
ATTNC_API attnc_status attnc_forward_workspace_bytes(const attnc_spec* spec,
                                                     const attnc_forward_args* args,
                                                     int64_t* bytes);
ATTNC_API attnc_status attnc_jvp_workspace_bytes(const attnc_spec* spec, const attnc_jvp_args* args,
                                                 int64_t* bytes);

/* Computes the gradients that `args` has tensors for. Synchronizes like attnc_forward. */
ATTNC_API attnc_status attnc_backward(const attnc_spec* spec, const attnc_backward_args* args);

/* Computes the tangent of the output. Synchronizes like attnc_forward. */
ATTNC_API attnc_status attnc_jvp(const attnc_spec* spec, const attnc_jvp_args* args);

/* Sets `keep`, a bool tensor on the CPU, to true where dropout keeps a weight. It is the slice of
 * (batch, heads, q_len, kv_len) that starts at the four indices of `origin`, or at 0 if that is
 * null. `random` must hold values, not addresses; if it is null, the spec's seed is used. */
ATTNC_API attnc_status attnc_dropout_mask(const attnc_spec* spec, const attnc_random_state* random,
                                          const DLTensor* keep, const int64_t* origin);

/* Per-process counters. */
typedef struct attnc_stats {
  size_t size;
  int64_t compiles;
  int64_t cache_hits; /* Calls that found their kernel in memory, on disk or in a bundle. */
  int64_t disk_hits;  /* The subset of those hits served from disk. */
  int64_t launches;
  int64_t bundle_hits; /* The subset of cache hits served from a bundle. */
} attnc_stats;

ATTNC_API attnc_status attnc_get_stats(attnc_stats* stats);

/* The maximum thread count of a CPU call, including the caller. 0 restores the default. */
ATTNC_API int32_t attnc_get_threads(void);
ATTNC_API attnc_status attnc_set_threads(int32_t count);

/* Loads a bundle, whose kernels later calls use. See docs/deploying.md. */
ATTNC_API attnc_status attnc_load_bundle(const char* path);

/* The tuning result for one kernel. Valid during the callback that receives it. */
typedef struct attnc_tuned {
  size_t size;
  const char* kernel; /* "forward", "training forward" or "backward". */
  const char* default_schedule;
  const char* best_schedule;
  double default_seconds;
  double best_seconds;
  int32_t candidates;
  int32_t tried;
  int32_t rejected;
  const char* record; /* The tuning record's path. Empty until the kernel's last report. */
} attnc_tuned;

/* Every field is optional. */
typedef struct attnc_tune_args {
  size_t size;
  const char* device;               /* "cpu", "cuda" or "cuda:N". */
  int32_t backward;                 /* If not 0, tunes the training forward and the backward too. */
  double budget_seconds;            /* 0 means 60. */
  const attnc_forward_args* inputs; /* Shapes, layouts and mask values. Never written. */
  /* Called periodically on the calling thread. Returning 0 stops tuning and keeps the best result
   * so far. */
  int32_t (*progress)(const attnc_tuned* so_far, void* context);
  void* context;
} attnc_tune_args;

/* Times the candidate schedules for `spec` and records the fastest. See docs/tuning.md. */
ATTNC_API attnc_status attnc_tune(const attnc_spec* spec, const attnc_tune_args* args);

#ifdef __cplusplus
}
#endif

#endif
