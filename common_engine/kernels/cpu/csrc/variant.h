// The interface of a variant, which is the kernels compiled for one instruction set. Activations are always fp32 and
// row-major.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace baton {

// The storage types of weights and of the KV cache. Only weights can be integers. float8 is E4M3.
enum class Dtype { bfloat16, float16, float32, float8, int8, int4 };

// A weight matrix in a variant's packed layout. A gated one holds the gate and up projections, each of `output_size`
// rows, and computes silu(gate) * up.
struct Matrix {
  void* data;
  const float* bias;  // [output_size], or twice that if gated; may be null
  Dtype dtype;
  long output_size, input_size;
  bool gated;
  // The remaining fields are for quantised types, and are those of `QuantizedWeight` in quantization.py.
  long num_columns, group_size;
  const int32_t* perm;  // [num_columns]: the input that each column takes; null if they are in order
};

// One adapter's change to a layer, which is B @ A. Both are empty if the adapter does not target the layer.
struct LoRAWeights {
  Matrix lora_a, lora_b;  // [num_projections * rank, input_size] and [output_size, rank], with an even rank
};

// The LoRA slots of a layer that merges up to three projections, each with its own rows of A.
struct LoRASlots {
  const LoRAWeights* slots;  // Slot 0 is always empty.
  long num_slots;
  Dtype dtype;
  long output_starts[3];  // Each projection's first row in the weight. An absent one starts past the end.
};

struct LinearArgs {
  const float* x;  // [rows, input_size]
  float* out;      // [rows, output_size]
  long rows;
  const float* norm;  // [input_size]: the weight of an RMS norm that is applied to x first; may be null
  float eps;
  bool add_to_out;
};

// This worker holds `count` experts from the id `first` on. Each token is routed to `top_k` of all `num_experts`.
struct MoE {
  const Matrix *gate_ups, *downs;
  long first, count, num_experts, top_k;
  bool renormalize;
};

// The KV cache is [block, KV head, layer, K or V, page]. `pages.h` describes a page.
struct KVCache {
  void* data;
  Dtype dtype;
  long num_layers, num_heads, num_kv_heads, head_dim, block_size;
};

// Consecutive tokens of one sequence. This is a row of `AttentionMetadata.spans` in interface.py.
struct Span {
  int32_t first_row, rows, first_position, table_offset;
};

struct AttentionArgs {
  float* qkv;  // [rows, (num_heads + 2 * num_kv_heads) * head_dim]
  long layer;
  const Span* spans;
  long num_spans;
  const int32_t* block_tables;
};

// An RMS norm of each query and key head, which is applied before RoPE.
struct QKNorm {
  const float* weights;  // [2, head_dim], for queries and for keys; may be null
  float eps;
};

// A value of 0 turns either option off.
struct AttentionOptions {
  long sliding_window;  // This includes the query's own position.
  float soft_cap;
};

// The sampling parameters of one row. A temperature of 0 is greedy, and a top_k of 0 turns it off.
struct SamplingRow {
  float temperature, min_p;
  int32_t top_k;
  float top_p;
  uint32_t noise[2];
};

struct Variant {
  const char* name;
  size_t (*packed_bytes)(const Matrix&);
  void (*pack)(ThreadPool&, const Matrix&, const void* weight, const float* scales);
  void (*embed)(ThreadPool&, const Matrix&, const int32_t* tokens, long count, float* out);
  void (*linear)(ThreadPool&, const Matrix&, const LinearArgs&);
  void (*lora_linear)(ThreadPool&, const Matrix&, const LinearArgs&, const LoRASlots&, const int32_t* slots);
  void (*fused_moe)(ThreadPool&, const MoE&, const LinearArgs&, const float* logits);
  void (*rotate_and_store)(ThreadPool&, const KVCache&, const AttentionArgs&, const float* cos_sin_cache, QKNorm);
  void (*attend)(ThreadPool&, const KVCache&, const AttentionArgs&, AttentionOptions, float* out);
  void (*log_softmax)(ThreadPool&, const float* logits, long rows, long vocab_size, float* out);
  void (*sample)(ThreadPool&, const float* logits, long rows, long vocab_size, const SamplingRow*, int32_t* tokens);
  void (*probe_bandwidth)(ThreadPool&, const void* data, long bytes);
  void (*probe_arithmetic)(ThreadPool&, Dtype, long rounds, double* operations);
};

}  // namespace baton
