// A linear layer in 16-bit integers, of which AVX2 multiplies twice as many at once as floats.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

constexpr int ROWS = 6;         // Inputs at once: as many sums as fit the registers.
constexpr int BLOCK_ROWS = 96;  // They stay in the cache while the weights pass.

// Returns the scale. The codes' length stays under LENGTH, so no sum of products can overflow.
float encode(const float* numbers, int16_t* codes, int width) {
  float squares = 0, largest = 0;
#pragma omp simd reduction(+ : squares) reduction(max : largest)
  for (int at = 0; at < width; ++at) {
    squares += numbers[at] * numbers[at];
    largest = std::max(largest, std::abs(numbers[at]));
  }
  const float scale = std::max(std::sqrt(squares) / LENGTH, largest / INT16_MAX);
  const __m256 inverse = _mm256_set1_ps(scale > 0 ? 1 / scale : 0);
  for (int at = 0; at < width; at += 8) {
    const __m256i eight = _mm256_cvtps_epi32(_mm256_loadu_ps(numbers + at) * inverse);
    _mm_storeu_si128((__m128i*)(codes + at), _mm_packs_epi32(_mm256_castsi256_si128(eight),
                                                             _mm256_extracti128_si256(eight, 1)));
  }
  return scale;
}

// One panel's 16 outputs, for COUNT inputs.
template <int COUNT>
void multiply(const int16_t* codes, const float* scales, const int16_t* panel,
              const float* panel_scales, float* result, int64_t outputs, int64_t width) {
  __m256i sums[COUNT][2] = {};
  for (int64_t at = 0; at < width; at += 2, panel += 32) {
    if (COUNT < ROWS) __builtin_prefetch(panel + 1024);
    const __m256i low = _mm256_loadu_si256((const __m256i*)panel);
    const __m256i high = _mm256_loadu_si256((const __m256i*)panel + 1);
#pragma GCC unroll 6
    for (int row = 0; row < COUNT; ++row) {
      int32_t pair;
      std::memcpy(&pair, codes + row * width + at, sizeof pair);
      const __m256i input = _mm256_set1_epi32(pair);
      sums[row][0] = _mm256_add_epi32(sums[row][0], _mm256_madd_epi16(input, low));
      sums[row][1] = _mm256_add_epi32(sums[row][1], _mm256_madd_epi16(input, high));
      // Or the compiler forms every product first, and runs out of registers.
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

// numbers and codes are [rows, width], and scales [rows]. 8 divides width.
extern "C" void quantise(const float* numbers, int16_t* codes, float* scales, int rows, int width,
                         int threads) {
#pragma omp parallel for num_threads(threads) if (rows > ROWS)
  for (int64_t row = 0; row < rows; ++row)
    scales[row] = encode(numbers + row * width, codes + row * width, width);
}

// panels is [outputs / 16, width / 2, 16, 2], and result [rows, outputs].
extern "C" void linear(const int16_t* codes, const float* scales, const int16_t* panels,
                       const float* panel_scales, float* result, int rows, int outputs, int width,
                       int threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t block = 0; block < rows; block += BLOCK_ROWS)
    for (int64_t first = 0; first < outputs; first += 16)
      for (int64_t row = block; row < std::min<int64_t>(rows, block + BLOCK_ROWS); row += ROWS)
        KERNELS[std::min<int64_t>(ROWS, rows - row) - 1](
            codes + row * width, scales + row, panels + first * width, panel_scales + first,
            result + row * outputs + first, outputs, width);
}
