// What a matmul computes, and its epilogue, into which LoRA, the bias, the activation and the residual are fused.
#pragma once

#include "elementwise.h"
#include "lora_expand.h"

namespace baton {
namespace {

struct MatmulProblem {
  Matrix matrix;
  LinearArgs args;
  const int32_t* input_rows = nullptr;  // [rows]: the rows of x to gather; null for the first `rows` of them
  const LoRASlots* lora = nullptr;
  const LoRAExpandArgs* lora_rows = nullptr;  // [rows], if `lora` is set
  const float* row_scales = nullptr;          // [rows]: a factor of each row's input; may be null
  long x_stride = 0, out_stride = 0;          // These are 0 if the rows are contiguous.
};

// A panel's outputs lie a row apart, which the hardware does not prefetch, so the epilogue would wait for each row.
ALWAYS_INLINE void prefetch_outputs(const MatmulProblem& problem, long first, long rows, long panel) {
  const long stride = problem.out_stride ? problem.out_stride : problem.matrix.output_size;
  const long width = outputs_per_panel(problem.matrix);
  const float* out = problem.args.out + first * stride + panel * width;
  for (long row = 0; row < rows; row++, out += stride) {
    __builtin_prefetch(out, 1);
    __builtin_prefetch(out + width - 1, 1);
  }
}

// Writes one panel's outputs for `rows` rows from `first` on, given their dot products.
__attribute__((noinline)) void run_epilogue(const MatmulProblem& problem, Vec (*sums)[2], long first, long rows,
                                            long panel) {
  for (long row = 0; row < rows && problem.row_scales; row++)
    for (Vec& sum : sums[row]) sum *= problem.row_scales[first + row];
  // These are copies, because the compiler would read the originals again after every store.
  const Matrix matrix = problem.matrix;
  const LinearArgs args = problem.args;
  const long output_size = matrix.output_size;
  const long column = panel * outputs_per_panel(matrix);
  const long left = output_size - column;
  const long second = column + (matrix.gated ? output_size : kLanes);
  const long second_left = matrix.gated ? left : left - kLanes;
  if (matrix.output_scales) {
    // FP4's weights were doubled to make them integers.
    const float factor = matrix.dtype == Dtype::nvfp4 ? kWidenScale<Float8> / 2 : 0.5f;
    const Vec low_scales = load_partial(matrix.output_scales + column, left) * factor;
    const Vec high_scales = load_partial(matrix.output_scales + second, second_left) * factor;
    for (long row = 0; row < rows; row++) {
      sums[row][0] *= low_scales;
      sums[row][1] *= high_scales;
    }
  }
  if (problem.lora) add_lora(sums, problem.lora_rows + first, rows, *problem.lora, panel, {column, second});
  for (long row = 0; row < rows && matrix.bias; row++) {
    sums[row][0] += load_partial(matrix.bias + column, left);
    sums[row][1] += load_partial(matrix.bias + second, second_left);
  }
  const long out_stride = problem.out_stride ? problem.out_stride : output_size;
  for (long row = 0; row < rows; row++) {
    float* const out = args.out + (first + row) * out_stride + column;
    if (matrix.gated) {
      store_or_add(out, apply(matrix.activation, sums[row][0], sums[row][1]), left, args.add_to_out);
    } else {
      store_or_add(out, apply(matrix.activation, sums[row][0], broadcast(1)), left, args.add_to_out);
      store_or_add(out + kLanes, apply(matrix.activation, sums[row][1], broadcast(1)), second_left, args.add_to_out);
    }
  }
}

}  // namespace
}  // namespace baton
