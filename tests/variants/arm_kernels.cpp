// Runs a matmul or attention on one of the Arm variants, for test_arm.py, which starts it under QEMU.
//
//   arm_kernels                          lists the variants that this CPU can run
//   arm_kernels VARIANT KERNEL SIZE...   reads the operands from standard input
//
// It writes the result once for each of kChunkSizes, having computed it that many rows at a time.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

#include "dispatch.h"

using namespace baton;

namespace {

constexpr long kChunkSizes[] = {1 << 20, 1, 2, 3, 4, 7, 11};

// Each operand is its size in bytes, and then its data.
template <class T>
std::vector<T> read_operand() {
  long bytes = 0;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::abort();
  std::vector<T> values(bytes / sizeof(T));
  if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::abort();
  return values;
}

template <class Function>
void write_for_each_chunk_size(long rows, long columns, const Function& run_chunk) {
  for (const long chunk_size : kChunkSizes) {
    std::vector<float> out(rows * columns);
    for (long first = 0; first < rows; first += chunk_size)
      run_chunk(first, std::min(chunk_size, rows - first), out.data() + first * columns);
    std::fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}

void run_linear(const Variant& variant, ThreadPool& threads, Dtype dtype, long output_size, long input_size,
                long group_size) {
  const auto weights = read_operand<char>();
  const auto scales = read_operand<char>();
  const auto row_scales = read_operand<float>();
  const auto x = read_operand<float>();
  Matrix matrix{.dtype = dtype,
                .output_size = output_size,
                .input_size = input_size,
                .num_columns = input_size,
                .group_size = group_size,
                .output_scales = row_scales.empty() ? nullptr : row_scales.data()};
  std::vector<char> packed(variant.packed_bytes(matrix));
  matrix.data = packed.data();
  std::vector<const void*> rows;
  for (long row = 0; row < output_size; row++) rows.push_back(weights.data() + row * weights.size() / output_size);
  variant.pack(threads, matrix, rows.data(), scales.data());
  write_for_each_chunk_size(x.size() / input_size, output_size, [&](long first, long count, float* out) {
    variant.linear(threads, matrix, {x.data() + first * input_size, out, count});
  });
}

// It runs one sequence, with a head_dim that is a multiple of 16.
void run_attention(const Variant& variant, ThreadPool& threads, Dtype dtype, long num_heads, long num_kv_heads,
                   long head_dim) {
  constexpr long kBlockSize = 16;
  const auto qkv = read_operand<float>();
  const auto cos_sin = read_operand<float>();
  const long width = (num_heads + 2 * num_kv_heads) * head_dim;
  const long length = qkv.size() / width;
  std::vector<int32_t> block_table(length / kBlockSize + 1);
  std::iota(block_table.begin(), block_table.end(), 0);
  const long slice_stride = 2 * kBlockSize * head_dim;
  std::vector<float> pages(block_table.size() * num_kv_heads * slice_stride);
  const KVCache cache{pages.data(), dtype, num_heads, num_kv_heads, head_dim, kBlockSize, 1, slice_stride};
  write_for_each_chunk_size(length, num_heads * head_dim, [&](long first, long count, float* out) {
    std::vector<float> chunk(qkv.begin() + first * width, qkv.begin() + (first + count) * width);
    const View view{chunk.data(), count, width, width};
    const Span span{0, int32_t(count), int32_t(first), 0};
    const Batch batch{0, &span, 1, block_table.data()};
    const QKOptions options{.query_scale = 1, .key_factor = 1, .value_factor = 1};
    variant.rotate_and_store(threads, cache, view, batch, {cos_sin.data(), head_dim}, options);
    variant.attend(threads, cache, view, batch, {}, out);
  });
}

}  // namespace

int main(int argc, char** argv) {
  ThreadPool threads(1);
  for (const Variant* variant : runnable_variants()) {
    if (argc == 1) {
      std::puts(variant->name);
    } else if (std::string(argv[1]) == variant->name) {
      const auto run = std::string(argv[2]) == "linear" ? run_linear : run_attention;
      run(*variant, threads, Dtype(std::atoi(argv[3])), std::atol(argv[4]), std::atol(argv[5]), std::atol(argv[6]));
    }
  }
}
