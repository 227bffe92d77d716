// The AVX-512 and AMX intrinsics that the kernels use, in plain C++, so that any x86 CPU can test those variants. Each
// follows its pseudocode in Intel's Intrinsics Guide.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

// The kernels are compiled without optimisation, which is quick, and spend their time in these.
#define EMULATED [[maybe_unused]] static __attribute__((noinline, optimize("O2")))

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Lanes = typename VectorOf<T, kCount>::Type;

using __m512 = Lanes<float, 16>;
using __m512bh = Lanes<uint16_t, 32>;
using __m512i = Lanes<int16_t, 32>;
using __m256i = Lanes<uint16_t, 16>;
using __m128i = Lanes<uint8_t, 16>;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// The instructions take a subnormal number for zero.
#define FROM_BFLOAT16(bits) __builtin_bit_cast(float, uint32_t((bits) & 0x7f80 ? (bits) : (bits) & 0x8000) << 16)

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; i--) sum[i / 2] = __builtin_fmaf(FROM_BFLOAT16(a[i]), FROM_BFLOAT16(b[i]), sum[i / 2]);
  return sum;
}

EMULATED __m256i _mm512_cvtneps_pbh(__m512 value) {
  __m256i out{};
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, float(value[i]));
    if (value[i] != value[i])
      out[i] = bits >> 16 | 0x40;
    else
      out[i] = bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
  }
  return out;
}

EMULATED __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 out{};
  for (int i = 0; i < 16; i++) out[i] = __builtin_bit_cast(_Float16, uint16_t(halves[i]));
  return out;
}

EMULATED __m256i _mm512_cvtps_ph(__m512 value, int) {
  __m256i out{};
  for (int i = 0; i < 16; i++) out[i] = __builtin_bit_cast(uint16_t, _Float16(value[i]));
  return out;
}

EMULATED __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
  return __m512i(__builtin_convertvector(bytes, Lanes<uint32_t, 16>));
}

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i halves) {
  return __m512i(__builtin_convertvector(halves, Lanes<uint32_t, 16>));
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  Lanes<uint8_t, 64> out = Lanes<uint8_t, 64>(indices);
  for (int i = 0; i < 64; i++) out[i] = out[i] & 0x80 ? 0 : Lanes<uint8_t, 64>(table)[i / 16 * 16 + out[i] % 16];
  return __m512i(out);
}

EMULATED __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  Lanes<uint32_t, 16> out = Lanes<uint32_t, 16>(sums);
  for (int i = 0; i < 32; i++) out[i / 2] += a[i] * b[i];
  return __m512i(out);
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return _mm512_dpwssd_epi32(__m512i{}, a, b); }

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  Lanes<uint32_t, 16> out = Lanes<uint32_t, 16>(sums);
  for (int i = 0; i < 64; i++) out[i / 4] += Lanes<uint8_t, 64>(a)[i] * Lanes<int8_t, 64>(b)[i];
  return __m512i(out);
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  __m512i out{};
  for (int i = 0; i < 32; i++) {
    int sum = 0;
    for (int k = 2 * i; k < 2 * i + 2; k++) sum += Lanes<uint8_t, 64>(a)[k] * Lanes<int8_t, 64>(b)[k];
    out[i] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return out;
}

// AMX. It aborts where the hardware would fault, and on any shape but the full one.
static thread_local bool are_tiles_configured;
static thread_local union {
  float floats[16];
  int32_t ints[16];
  uint16_t halves[32];
  int8_t bytes[64];
} tile_registers[8][16];

EMULATED void _tile_loadconfig(const void* config) {
  uint8_t expected[64] = {1};
  for (int tile = 0; tile < 8; tile++) {
    expected[16 + 2 * tile] = 64;
    expected[48 + tile] = 16;
  }
  if (std::memcmp(config, expected, sizeof expected)) std::abort();
  std::memset(tile_registers, 0, sizeof tile_registers);
  are_tiles_configured = true;
}

EMULATED void _tile_release() { are_tiles_configured = false; }

EMULATED void _tile_zero(int tile) {
  if (!are_tiles_configured) std::abort();
  std::memset(tile_registers[tile], 0, sizeof tile_registers[tile]);
}

EMULATED void _tile_loadd(int tile, const void* base, long stride) {
  if (!are_tiles_configured) std::abort();
  for (int row = 0; row < 16; row++)
    std::memcpy(&tile_registers[tile][row], static_cast<const char*>(base) + row * stride, 64);
}

EMULATED void _tile_stored(int tile, void* base, long stride) {
  if (!are_tiles_configured) std::abort();
  for (int row = 0; row < 16; row++)
    std::memcpy(static_cast<char*>(base) + row * stride, &tile_registers[tile][row], 64);
}

EMULATED void _tile_dpbf16ps(int sums, int a, int b) {
  if (!are_tiles_configured || sums == a || sums == b || a == b) std::abort();
  for (int row = 0; row < 16; row++) {
    float parts[32] = {};
    for (int k = 0; k < 16; k++) {
      const uint16_t* const left = tile_registers[a][row].halves + 2 * k;
      const uint16_t* const right = tile_registers[b][k].halves;
      for (int i = 0; i < 32; i++)
        parts[i] = __builtin_fmaf(FROM_BFLOAT16(left[i % 2]), FROM_BFLOAT16(right[i]), parts[i]);
    }
    for (int n = 0; n < 16; n++) tile_registers[sums][row].floats[n] += parts[2 * n] + parts[2 * n + 1];
  }
}

EMULATED void _tile_dpbssd(int sums, int a, int b) {
  if (!are_tiles_configured || sums == a || sums == b || a == b) std::abort();
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 64; i++)
        tile_registers[sums][row].ints[i / 4] +=
            tile_registers[a][row].bytes[4 * k + i % 4] * tile_registers[b][k].bytes[i];
}
