// Linear layers, RMS norms and the rotary embedding, for the few rows of a decode step.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int LANES = 16, MOST_ROWS = 4;  // Rows at once: as many sums as fit the registers.
#else
constexpr int LANES = 8, MOST_ROWS = 2;
#endif
constexpr int STREAMS = 4;  // A core reads memory faster from several places at once.
constexpr int AHEAD = 512;  // Numbers.

using Floats = float __attribute__((vector_size(4 * LANES)));

inline Floats load(const float* source) {
  Floats result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

inline float sum(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[LANES / 4], total = {};
  std::memcpy(parts, &x, sizeof x);
  for (Four part : parts) total += part;
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// One output of each stream, for ROWS inputs.
template <int ROWS>
void multiply(const float* inputs, const float* weight, const float* bias, float* result,
              const int64_t* owns, int outputs, int width) {
  Floats sums[ROWS][STREAMS] = {};
  for (int at = 0; at < width; at += LANES) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream) {
      const float* own = weight + owns[stream] * width + at;
      __builtin_prefetch(own + AHEAD);
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row)
        sums[row][stream] += load(own) * load(inputs + row * width + at);
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream)
      result[row * outputs + owns[stream]] =
          sum(sums[row][stream]) + (bias ? bias[owns[stream]] : 0);
}

}  // namespace

// inputs is [rows, width], weight [outputs, width] and result [rows, outputs]. 16 divides width.
extern "C" void linear(const float* inputs, const float* weight, const float* bias, float* result,
                       int rows, int outputs, int width, int threads) {
  const int64_t length = (outputs + STREAMS - 1) / STREAMS;
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < length; ++first) {
    int64_t owns[STREAMS];
    for (int stream = 0; stream < STREAMS; ++stream)
      owns[stream] = first + stream * length < outputs ? first + stream * length : first;
    for (int row = 0; row < rows;) {
      const int count = rows - row >= MOST_ROWS ? MOST_ROWS : std::min(2, rows - row);
      const auto kernel = count == 1 ? multiply<1> : count == 2 ? multiply<2> : multiply<MOST_ROWS>;
      kernel(inputs + row * width, weight, bias, result + row * outputs, owns, outputs, width);
      row += count;
    }
  }
}

extern "C" void rms_norm(const float* inputs, const float* weight, float* result, int rows,
                         int width, float epsilon) {
  for (int row = 0; row < rows; ++row, inputs += width, result += width) {
    double squares = 0;
    for (int at = 0; at < width; ++at) squares += inputs[at] * inputs[at];
    const float scale = 1 / std::sqrt(squares / width + epsilon);
    for (int at = 0; at < width; ++at) result[at] = inputs[at] * scale * weight[at];
  }
}

// It pairs the two halves of a vector. vectors is [rows, heads, dim], and cos and sin [rows, dim].
extern "C" void rotate(const float* vectors, const float* cos, const float* sin, float* result,
                       int rows, int heads, int dim) {
  const int half = dim / 2;
  for (int row = 0; row < rows; ++row, cos += dim, sin += dim)
    for (int head = 0; head < heads; ++head, vectors += dim, result += dim)
      for (int low = 0, high = half; low < half; ++low, ++high) {
        result[low] = vectors[low] * cos[low] - vectors[high] * sin[low];
        result[high] = vectors[high] * cos[high] + vectors[low] * sin[high];
      }
}
