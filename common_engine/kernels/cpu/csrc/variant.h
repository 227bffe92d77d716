// What one instruction set's kernels offer. Activations are fp32 and row-major throughout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace baton {

// How weights and KV are stored. Only weights can be integers. float8 is E4M3.
enum class Dtype { bfloat16, float16, float32, float8, int8, int4 };

// A weight matrix in a variant's packed layout. A gated one holds two matrices of `outputs` rows,
// gate and up, and yields silu(gate) * up.
struct Matrix {
  void* data;
  const float* bias;  // [outputs], twice over if gated; may be null
  Dtype dtype;
  long outputs, inputs;
  bool gated;
  // The rest is for quantised types, as in `quantization.py`.
  long columns, group;
  const int32_t* order;  // [columns]: the input that each column takes; null if they are in order
};

// One adapter's change to a layer: up @ down. Both are empty if it leaves the layer alone.
struct LowRank {
  Matrix down, up;  // [parts * rank, inputs] and [outputs, rank], with an even rank
};

// The adapters of a layer that fuses up to three parts, each with a `down` of its own.
struct Bank {
  const LowRank* slots;  // slot 0 is always empty
  long slot_count;
  Dtype dtype;
  long part_starts[3];  // among the weight's rows; a part that is absent starts past the last
};

struct LinearArgs {
  const float* x;  // [rows, inputs]
  float* out;      // [rows, outputs]
  long rows;
  const float* norm;  // [inputs]: RMS-normalise x first; may be null
  float epsilon;
  bool add_to_out;
};

// The experts that this worker holds, out of `total`. Each token takes its `active` likeliest.
struct Mixture {
  const Matrix *gate_ups, *downs;
  long first, count, total, active;
  bool renormalize;
};

// The KV pool: [block, KV head, layer, K or V, page]. `pages.py` describes a page.
struct Pool {
  void* data;
  Dtype dtype;
  long layers, heads, kv_heads, head_size, block_size;
};

// Consecutive tokens of one sequence.
struct Run {
  int32_t first_row, rows, first_position, table_offset;
};

struct AttentionArgs {
  float* qkv;  // [rows, (heads + 2 kv_heads) * head_size]
  long layer;
  const Run* runs;
  long run_count;
  const int32_t* block_tables;
};

// RMS normalisation of each head, before RoPE.
struct HeadNorm {
  const float* weights;  // [2, head_size], for queries and for keys; may be null
  float epsilon;
};

// What a layer's queries see. 0 turns either off.
struct Sight {
  long window;  // positions, the query's own included
  float softcap;
};

// How to pick one row's token. A temperature of 0 is greedy, and a top_k of 0 is off.
struct Draw {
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
  void (*adapted_linear)(ThreadPool&, const Matrix&, const LinearArgs&, const Bank&, const int32_t* slots);
  void (*mix)(ThreadPool&, const Mixture&, const LinearArgs&, const float* logits);
  void (*rotate_and_store)(ThreadPool&, const Pool&, const AttentionArgs&, const float* rotary, HeadNorm);
  void (*attend)(ThreadPool&, const Pool&, const AttentionArgs&, Sight, float* out);
  void (*log_softmax)(ThreadPool&, const float* logits, long rows, long vocab, float* out);
  void (*sample)(ThreadPool&, const float* logits, long rows, long vocab, const Draw*, int32_t* tokens);
  void (*probe_bandwidth)(ThreadPool&, const void* data, long bytes);
  void (*probe_arithmetic)(ThreadPool&, Dtype, long rounds, double* operations);
};

}  // namespace baton
