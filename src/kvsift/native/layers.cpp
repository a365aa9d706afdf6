// Linear layers, RMS norms, RoPE and elementwise operators, for the few rows of a decode step.
// Each kernel takes one struct, which `Kernel` in build.py packs.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

// MAX_ROWS rows are multiplied at once, which is as many as have room for their sums in registers.
#ifdef __AVX512F__
constexpr int LANES = 16, MAX_ROWS = 4, PREFETCH_FLOATS = 512;
#else
constexpr int LANES = 8, MAX_ROWS = 3, PREFETCH_FLOATS = 64;
#endif
constexpr int STREAMS = 4;  // A core reads memory faster from several places at once.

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

// Computes the STREAMS output features that `features` lists, for ROWS inputs. Meanwhile it
// prefetches from `prefetch` floats past the start of each feature's weights, in steps of `step`.
template <int ROWS>
void dot_products(const float* inputs, const float* weight, const float* bias, float* result,
                  const int64_t* features, int outputs, int width, int64_t prefetch, int step) {
  Floats sums[ROWS][STREAMS] = {};
  for (int column = 0; column < width; column += LANES, prefetch += step) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream) {
      const float* start = weight + features[stream] * width;
      __builtin_prefetch(start + prefetch);
      Floats weights = load(start + column);
#ifdef __FMA__
      asm("" : "+v"(weights));  // Without this, the compiler loads them again for each row.
#endif
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row)
        sums[row][stream] += weights * load(inputs + row * width + column);
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream)
      result[row * outputs + features[stream]] =
          sum(sums[row][stream]) + (bias ? bias[features[stream]] : 0);
}

constexpr decltype(&dot_products<1>) KERNELS[] = {dot_products<1>, dot_products<2>, dot_products<3>,
                                                  dot_products<MAX_ROWS>};

}  // namespace

struct Linear {
  const float *inputs, *weight, *bias;  // [rows, width], [outputs, width], and [outputs] or null
  float* result;                        // [rows, outputs]
  int rows, outputs, width, threads;    // There is at least one row, and 16 divides the width.
};

extern "C" void linear(const Linear* call) {
  const int rows = call->rows, outputs = call->outputs, width = call->width;
  const int64_t length = (outputs + STREAMS - 1) / STREAMS;
  const int passes = (rows + MAX_ROWS - 1) / MAX_ROWS;
  const int step = (LANES + passes - 1) / passes;
#pragma omp parallel for num_threads(call->threads)
  for (int64_t first = 0; first < length; ++first) {
    int64_t features[STREAMS];
    for (int stream = 0; stream < STREAMS; ++stream)
      features[stream] = first + stream * length < outputs ? first + stream * length : first;
    for (int pass = 0, row = 0; pass < passes; ++pass, row += MAX_ROWS) {
      // Several passes each prefetch a share of the next weights, so that memory is never idle.
      const int prefetch = passes > 1 ? width + pass * width / passes : PREFETCH_FLOATS;
      KERNELS[std::min(MAX_ROWS, rows - row) - 1](call->inputs + row * width, call->weight,
                                                  call->bias, call->result + row * outputs,
                                                  features, outputs, width, prefetch, step);
    }
  }
}

struct RmsNorm {
  const float *inputs, *weight;
  float* result;
  int rows, width;
  float epsilon;
};

extern "C" void rms_norm(const RmsNorm* call) {
  auto [inputs, weight, result, rows, width, epsilon] = *call;
  for (int row = 0; row < rows; ++row, inputs += width, result += width) {
    double squares = 0;
    for (int i = 0; i < width; ++i) squares += inputs[i] * inputs[i];
    const float scale = 1 / std::sqrt(squares / width + epsilon);
    for (int i = 0; i < width; ++i) result[i] = inputs[i] * scale * weight[i];
  }
}

struct Rotate {
  const float *vectors, *cos, *sin;  // [rows, heads, dim], [rows, dim] and [rows, dim]
  float* result;
  int rows, heads, dim;
};

// Applies the RoPE that pairs the two halves of a vector.
extern "C" void rotate(const Rotate* call) {
  auto [vectors, cos, sin, result, rows, heads, dim] = *call;
  const int half = dim / 2;
  for (int row = 0; row < rows; ++row, cos += dim, sin += dim)
    for (int head = 0; head < heads; ++head, vectors += dim, result += dim)
      for (int low = 0, high = half; low < half; ++low, ++high) {
        result[low] = vectors[low] * cos[low] - vectors[high] * sin[low];
        result[high] = vectors[high] * cos[high] + vectors[low] * sin[high];
      }
}

struct Elementwise {
  const float *x, *y;
  float* result;
  int count;
};

extern "C" void add(const Elementwise* call) {
  for (int i = 0; i < call->count; ++i) call->result[i] = call->x[i] + call->y[i];
}

extern "C" void multiply(const Elementwise* call) {
  for (int i = 0; i < call->count; ++i) call->result[i] = call->x[i] * call->y[i];
}

extern "C" void silu(const Elementwise* call) {
  for (int i = 0; i < call->count; ++i) call->result[i] = call->x[i] / (1 + std::exp(-call->x[i]));
}

struct RecordedCall {
  void (*kernel)(const void*);
  const void* arguments;
};

// Replays part of a tape.
extern "C" void run_all(const RecordedCall* calls, int count) {
  for (int i = 0; i < count; ++i) calls[i].kernel(calls[i].arguments);
}
