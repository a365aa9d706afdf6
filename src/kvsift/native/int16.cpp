// A linear layer in 16-bit integers. AVX2 multiplies twice as many of those at once as of floats.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int ROWS = 6;         // The sums of this many input rows fit in the registers.
constexpr int BLOCK_ROWS = 96;  // This many input rows stay in the CPU's cache.

// Rounds one row to codes, and returns their scale. Their L2 norm stays under MAX_NORM, so no dot
// product can overflow 32 bits.
float encode(const float* numbers, int16_t* codes, int width) {
  float squares = 0, largest = 0;
#pragma omp simd reduction(+ : squares) reduction(max : largest)
  for (int i = 0; i < width; ++i) {
    squares += numbers[i] * numbers[i];
    largest = std::max(largest, std::abs(numbers[i]));
  }
  const float scale = std::max(std::sqrt(squares) / MAX_NORM, largest / INT16_MAX);
  const __m256 inverse = _mm256_set1_ps(scale > 0 ? 1 / scale : 0);
  for (int i = 0; i < width; i += 8) {
    const __m256i eight = _mm256_cvtps_epi32(_mm256_loadu_ps(numbers + i) * inverse);
    _mm_storeu_si128((__m128i*)(codes + i), _mm_packs_epi32(_mm256_castsi256_si128(eight),
                                                             _mm256_extracti128_si256(eight, 1)));
  }
  return scale;
}

// Computes one panel's 16 output features for COUNT input rows.
template <int COUNT>
void multiply(const int16_t* codes, const float* scales, const int16_t* panel,
              const float* panel_scales, float* result, int64_t outputs, int64_t width) {
  __m256i sums[COUNT][2] = {};
  for (int64_t i = 0; i < width; i += 2, panel += 32) {
    if (COUNT < ROWS) __builtin_prefetch(panel + 1024);
    const __m256i low = _mm256_loadu_si256((const __m256i*)panel);
    const __m256i high = _mm256_loadu_si256((const __m256i*)panel + 1);
#pragma GCC unroll 6
    for (int row = 0; row < COUNT; ++row) {
      int32_t pair;
      std::memcpy(&pair, codes + row * width + i, sizeof pair);
      const __m256i input = _mm256_set1_epi32(pair);
      sums[row][0] = _mm256_add_epi32(sums[row][0], _mm256_madd_epi16(input, low));
      sums[row][1] = _mm256_add_epi32(sums[row][1], _mm256_madd_epi16(input, high));
      // Without this barrier, the compiler forms every product first and runs out of registers.
      asm volatile("" : "+x"(sums[row][0]), "+x"(sums[row][1]));
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < COUNT; ++row)
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half)
      _mm256_storeu_ps(result + row * outputs + 8 * half,
                       _mm256_cvtepi32_ps(sums[row][half]) *
                           _mm256_loadu_ps(panel_scales + 8 * half) * _mm256_set1_ps(scales[row]));
}

constexpr decltype(&multiply<1>) KERNELS[] = {multiply<1>, multiply<2>, multiply<3>,
                                              multiply<4>, multiply<5>, multiply<6>};

}  // namespace

struct Quantise {
  const float* numbers;  // [rows, width]. The width is a multiple of 8.
  int16_t* codes;        // [rows, width]
  float* scales;         // [rows]
  int rows, width, threads;
};

extern "C" void quantise(const Quantise* call) {
  const int width = call->width;
#pragma omp parallel for num_threads(call->threads) if (call->rows > ROWS)
  for (int64_t row = 0; row < call->rows; ++row)
    call->scales[row] = encode(call->numbers + row * width, call->codes + row * width, width);
}

struct Linear {
  const int16_t* codes;
  const float* scales;
  const int16_t* panels;  // [outputs / 16, width / 2, 16, 2]
  const float* panel_scales;
  float* result;  // [rows, outputs]
  int rows, outputs, width, threads;
};

extern "C" void linear(const Linear* call) {
  const int64_t rows = call->rows, outputs = call->outputs, width = call->width;
#pragma omp parallel for collapse(2) num_threads(call->threads)
  for (int64_t block = 0; block < rows; block += BLOCK_ROWS)
    for (int64_t first = 0; first < outputs; first += 16)
      for (int64_t row = block; row < std::min(rows, block + BLOCK_ROWS); row += ROWS)
        KERNELS[std::min<int64_t>(ROWS, rows - row) - 1](
            call->codes + row * width, call->scales + row, call->panels + first * width,
            call->panel_scales + first, call->result + row * outputs + first, outputs, width);
}
