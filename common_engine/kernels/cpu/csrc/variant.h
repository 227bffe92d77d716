// The interface of a variant, which is the kernels compiled for one instruction set. Activations are always fp32 and
// row-major.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace baton {

// The storage types of weights and of the KV cache. The types after float8, which is E4M3, are only for weights.
enum class Dtype { bfloat16, float16, float32, float8, int8, int4, nvfp4, mxfp4, w4a8 };

// `Activation` in interface.py defines these functions.
enum class ActivationFunction {
  none,
  silu,
  gelu,
  gelu_tanh,
  sigmoid,
  relu,
  relu2,
  swiglu_oai,
  clamped_silu,
  soft_cap,
  scale
};

struct Activation {
  ActivationFunction function;
  float alpha, limit;
};

// A range of the columns of an activation.
struct View {
  float* data;  // may be null where a view is optional
  long rows, columns, stride;
};

// A weight matrix in a variant's packed layout. A gated one holds the gate and up projections, each of `output_size`
// rows, and computes activation(gate) * up.
struct Matrix {
  void* data;
  const float* bias;  // [output_size], or twice that if gated; may be null
  Dtype dtype;
  long output_size, input_size;
  bool gated;
  Activation activation;
  // The remaining fields are for quantised types, and are those of `QuantizedWeight` in quantization.py.
  long num_columns, group_size;
  const int32_t* perm;         // [num_columns]: the input that each column takes; null if they are in order
  const float* output_scales;  // FP4's `row_scales`, laid out like `bias`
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

struct NormArgs {
  const float* weight;  // [columns]
  const float* bias;    // [columns] for a layer norm; null for an RMS norm
  float eps;
  long group_size;
  bool add_to_out;
};

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

// This is `MoERouting` in interface.py. The arrays may be null.
struct Routing {
  long num_experts, top_k;
  bool renormalize;
  Scoring scoring;
  const float* correction_bias;
  long num_groups, top_k_groups;
  const float* expert_scales;
  bool weights_input;
  const int32_t* expert_table;
};

// This worker holds `count` experts from the id `first` on.
struct MoE {
  const Matrix *gate_ups, *downs;
  long first, count;
  Routing routing;
};

// These three caches are laid out as `PageLayout`, `LatentLayout` and `StateLayout` in page_layout.py describe.
struct KVCache {
  void* data;
  Dtype dtype;
  long num_heads, num_kv_heads, head_dim, block_size, heads_per_slice, slice_stride;
};

struct LatentCache {
  void* data;
  Dtype dtype;
  long block_stride, num_heads, latent_dim, rope_dim, index_dim, positions_per_block, compress_ratio;
};

struct StateCache {
  float* data;
  long num_heads, num_groups, state_size, head_dim, num_channels, conv_kernel_size, num_slices, num_layers, page_stride;
};

// Consecutive tokens of one sequence. This is a row of `AttentionMetadata.spans` in interface.py.
struct Span {
  int32_t first_row, rows, first_position, table_offset;
};

// The sequences of a step, and the layer whose cache a kernel uses.
struct Batch {
  long layer;
  const Span* spans;
  long num_spans;
  const int32_t* block_tables;
};

struct RopeTable {
  const float* cos_sin;  // [positions, rotary_dim], with a position's cosines before its sines
  long rotary_dim;
  bool inverse = false;
  // These two are `MRoPEParams` in interface.py. They are null if a token's position is that in its sequence.
  const int32_t* mrope_positions = nullptr;  // [rows, 3]
  const int32_t* mrope_axes = nullptr;       // [rotary_dim / 2]
};

// What happens to the queries and keys beside RoPE.
struct QKOptions {
  const float* norm_weights;  // [2, head_dim], for an RMS norm of the queries and of the keys; may be null
  float eps;
  float query_scale;
  const float* position_scales;    // [positions]: a further factor of the queries; may be null
  float key_factor, value_factor;  // The keys and values are multiplied by these as they are stored.
};

// A value of 0 or null turns an option off.
struct AttentionOptions {
  long sliding_window;  // This includes the query's own position.
  float soft_cap;
  bool is_chunked;     // The window starts at the last multiple of its size.
  const float* sinks;  // [num_heads]
  // `AttentionOptions` in interface.py describes the rest.
  const int32_t* context_lens = nullptr;  // [rows]
  const float* relative_bias = nullptr;   // [num_heads, 2 * max_distance + 1]
  long max_distance = 0;
};

// The positions that each token attends to under sparse attention.
struct Selection {
  int32_t* positions;  // [rows, top_k], in rising order; null for all positions
  long top_k;
};

// What `LatentAttention.attend_and_merge` in interface.py takes beside the queries. All is zero for plain attention.
struct MergeOptions {
  long sliding_window;
  View earlier_output, earlier_lse;
  float* lse;  // [rows, num_heads], for the result
};

// This is `ScanParams` in interface.py.
struct ScanParams {
  const float *A, *dt_bias, *D;
  float dt_min, dt_max;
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
  void (*pack)(ThreadPool&, const Matrix&, const void* const* rows, const void* scales);
  void (*embed)(ThreadPool&, const Matrix&, const int32_t* tokens, long count, float* out);
  void (*linear)(ThreadPool&, const Matrix&, const LinearArgs&);
  void (*lora_linear)(ThreadPool&, const Matrix&, const LinearArgs&, const LoRASlots&, const int32_t* slots);
  void (*batched_linear)(ThreadPool&, const Matrix* matrices, long count, View x, float* out);
  void (*fused_moe)(ThreadPool&, const MoE&, const LinearArgs&, const float* logits, const int32_t* input_ids);
  void (*moe_route)(ThreadPool&, const MoE&, View logits, const int32_t* input_ids, float* weights, int32_t* experts);
  void (*moe_linear)(ThreadPool&, const Matrix* matrices, long count, View x, const int32_t* experts,
                     const float* row_scales, float* out);
  void (*moe_combine)(ThreadPool&, const MoE&, View expert_outputs, const int32_t* sorted_rows, const float* weights,
                      View out, bool add_to_out);
  void (*normalize)(ThreadPool&, View x, NormArgs, View out);
  void (*activate)(ThreadPool&, View x, Activation, View up, View out, bool add_to_out);
  void (*rotate)(ThreadPool&, View x, long head_dim, const Batch&, RopeTable, long position_step);
  void (*rotate_and_store)(ThreadPool&, const KVCache&, View qkv, const Batch&, RopeTable, QKOptions);
  void (*attend)(ThreadPool&, const KVCache&, View qkv, const Batch&, AttentionOptions, float* out);
  void (*store_latent)(ThreadPool&, const LatentCache&, View entries, const Batch&, long first_column);
  void (*select_positions)(ThreadPool&, const LatentCache&, View queries, View weights, const Batch&, Selection);
  void (*attend_latent)(ThreadPool&, const LatentCache&, View q_latent, View q_rope, const Batch&, float scale,
                        Selection, MergeOptions, float* out);
  void (*conv)(ThreadPool&, const StateCache&, View x, const float* weight, const float* bias, const Batch&,
               float* out);
  void (*scan)(ThreadPool&, const StateCache&, View qkv, View dt, View beta, ScanParams, const Batch&, float* out);
  void (*selective_scan)(ThreadPool&, const StateCache&, View x, View dt, View bc, const float* A, const float* D,
                         const Batch&, float* out);
  void (*compress)(ThreadPool&, View kv_gate, View position_bias, View states, const Batch&, View out);
  void (*hyper_connection_weights)(ThreadPool&, View logits, long num_streams, long num_iterations, float eps,
                                   float* out);
  void (*mix_streams)(ThreadPool&, View x, View weights, long hidden_size, View out, bool add_to_out);
  void (*log_softmax)(ThreadPool&, const float* logits, long rows, long vocab_size, float* out);
  void (*sample)(ThreadPool&, const float* logits, long rows, long vocab_size, const SamplingRow*, int32_t* tokens);
  void (*probe_bandwidth)(ThreadPool&, const void* data, long bytes);
  void (*probe_arithmetic)(ThreadPool&, Dtype, long rounds, double* operations);
};

}  // namespace baton
