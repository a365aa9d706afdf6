// Decode attention over unequal heads on a CPU, straight from their blocks, for float32 queries.
// attention/cpp_backend.py defines the constants, and cache/block_table.py describes the tables.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

namespace {

constexpr int LANES = 8;
constexpr int64_t SPAN = 256;  // Slots. Threads share out spans, since heads are unequal.
constexpr float NO_LOGIT = -1e30f;
constexpr bool QUANTISED = !std::is_same_v<Stored, float>;
constexpr int PACKING = std::is_same_v<Stored, uint8_t> ? 2 : 1;  // Numbers in one stored element.
enum Part { KEYS, VALUES, POSITIONS, SCALES };

using Signed = std::conditional_t<QUANTISED, int8_t, float>;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Codes = int8_t __attribute__((vector_size(LANES)));

inline Floats load(const float* source) {
  Floats result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

inline Floats load(const int8_t* source) {
  Codes codes;
  std::memcpy(&codes, source, sizeof codes);
  return __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
}

// The numbers from `at` on, of a stored vector of DIM.
template <int DIM>
inline Floats read(const Stored* vector, int at) {
  if constexpr (PACKING == 1) return load(reinterpret_cast<const Signed*>(vector) + at);
  const Floats bytes = load(reinterpret_cast<const int8_t*>(vector) + at % (DIM / 2));
  const Ints codes = (__builtin_convertvector(bytes, Ints) >> (at < DIM / 2 ? 0 : 4)) & 15;
  return __builtin_convertvector(codes, Floats) - 7.5f;
}

inline float sum(Floats x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

// For x <= 0: a power of 2, times a Taylor series for the rest.
inline Floats exponential(Floats x) {
  const Ints vanishes = x < -80.0f;
  x = (Floats)((Ints)x & ~vanishes);
  const Ints power = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(power, Floats);
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * (1.0f / 7) + 1;
  for (int term = 6; term > 0; --term) series = series * rest * (1.0f / term) + 1;
  return (Floats)((Ints)(series * (Floats)((power + 127) << 23)) & ~vanishes);
}

inline float scale_of(float exponent) {
  return std::exp2(exponent / STEPS_PER_OCTAVE - OCTAVE_OFFSET);
}

struct Head {
  const int64_t* blocks;
  int64_t position;

  template <class T>
  T* at(int64_t slot, Part part, int width) const {
    const int64_t address = blocks[slot / BLOCK_SIZE * ADDRESSES_PER_BLOCK + part];
    return reinterpret_cast<T*>(address) + slot % BLOCK_SIZE * width;
  }

  float scale(int64_t slot, Part part) const {
    return QUANTISED ? scale_of(at<int8_t>(slot, SCALES, 2)[part]) : 1.0f;
  }

  void write(int64_t slot, Part part, const float* vector, int dim) const {
    Stored* target = at<Stored>(slot, part, dim / PACKING);
    if (!QUANTISED) return void(std::memcpy(target, vector, dim * sizeof(float)));
    float largest = 0;
    for (int d = 0; d < dim; ++d) largest = std::max(largest, std::abs(vector[d]));
    const float octaves = std::log2(largest / float(LARGEST_CODE)) + OCTAVE_OFFSET;
    const float exponent = std::clamp(std::ceil(octaves * STEPS_PER_OCTAVE), -128.0f, 127.0f);
    const float step = scale_of(exponent);
    at<int8_t>(slot, SCALES, 2)[part] = exponent;
    const auto nibble = [&](int d) { return int(std::clamp(vector[d] / step + 8, 0.0f, 15.0f)); };
    for (int d = 0; d < dim / PACKING; ++d)
      target[d] = PACKING == 2 ? nibble(d) | nibble(d + dim / 2) << 4
                               : int(std::clamp(std::nearbyint(vector[d] / step), -127.0f, 127.0f));
  }
};

// Some slots of one head, and each query's softmax over them, not yet divided by its total.
struct Span {
  Head head;
  int64_t lane, start, stop;
  float peak[GROUP], total[GROUP], mixed[GROUP][VALUE_DIM];
};

void attend(Span& span, const float* queries, float scale, int64_t window, float softcap) {
  const Head head = span.head;
  const int count = span.stop - span.start;
  float weights[GROUP][SPAN];
  std::fill_n(span.peak, GROUP, NO_LOGIT);
  for (int at = 0; at < count; ++at) {
    const int64_t slot = span.start + at;
    const Stored* key = head.at<Stored>(slot, KEYS, KEY_DIM / PACKING);
    for (int d = 0; d < VALUE_DIM / PACKING; d += 64 / sizeof(Stored))
      __builtin_prefetch(head.at<Stored>(slot, VALUES, VALUE_DIM / PACKING) + d, 0, 2);
    const bool hidden = window && *head.at<int32_t>(slot, POSITIONS, 1) <= head.position - window;
    const float factor = scale * head.scale(slot, KEYS);
    for (int member = 0; member < GROUP; ++member) {
      Floats products = {};
      for (int d = 0; d < KEY_DIM; d += LANES)
        products += read<KEY_DIM>(key, d) * load(queries + member * KEY_DIM + d);
      float logit = sum(products) * factor;
      if (softcap) logit = std::tanh(logit / softcap) * softcap;
      weights[member][at] = hidden ? -INFINITY : logit;
      span.peak[member] = std::max(span.peak[member], weights[member][at]);
    }
  }
  for (int member = 0; member < GROUP; ++member) {
    float* own = weights[member];
    std::fill(own + count, own + (count + LANES - 1) / LANES * LANES, -INFINITY);
    Floats total = {}, mixed[VALUE_DIM / LANES] = {};
    for (int at = 0; at < count; at += LANES) {
      const Floats some = exponential(load(own + at) - span.peak[member]);
      std::memcpy(own + at, &some, sizeof some);
      total += some;
    }
    for (int at = 0; at < count; ++at) {
      const Stored* value = head.at<Stored>(span.start + at, VALUES, VALUE_DIM / PACKING);
      const float weight = own[at] * head.scale(span.start + at, VALUES);
#pragma GCC unroll 16
      for (int d = 0; d < VALUE_DIM / LANES; ++d)
        mixed[d] += weight * read<VALUE_DIM>(value, d * LANES);
    }
    span.total[member] = sum(total);
    std::memcpy(span.mixed[member], mixed, sizeof mixed);
  }
}

void merge(const Span* first, const Span* stop, int member, float sink, float* output) {
  float peak = sink;
  for (auto span = first; span < stop; ++span) peak = std::max(peak, span->peak[member]);
  float total = std::exp(sink - peak);
  for (auto span = first; span < stop; ++span) {
    const float share = std::exp(span->peak[member] - peak);
    total += share * span->total[member];
    for (int d = 0; d < VALUE_DIM; ++d) output[d] += share * span->mixed[member][d];
  }
  for (int d = 0; d < VALUE_DIM; ++d) output[d] /= total;
}

}  // namespace

// query and output are [rows, heads, GROUP, dim], and key and value [rows, heads, dim]. metadata is
// as AttentionMetadata describes it. A window or a soft cap of 0 is none.
extern "C" void decode(const float* query, const float* key, const float* value, const float* sinks,
                       const int64_t* metadata, float* output, int layer, int rows, int heads,
                       int window, int threads, float scale, float softcap) {
  const int64_t *positions = metadata, *tables = metadata + (1 + layer) * rows;
  std::vector<Span> spans;
  for (int64_t lane = 0; lane < rows * heads; ++lane) {
    const int64_t row = lane / heads;
    if (!tables[row]) continue;
    const int64_t* header = reinterpret_cast<int64_t*>(tables[row]) + lane % heads * HEADER_SIZE;
    const Head head{header + header[0], positions[row]};
    const int64_t slot = head.position + header[2];
    head.write(slot, KEYS, key + lane * KEY_DIM, KEY_DIM);
    head.write(slot, VALUES, value + lane * VALUE_DIM, VALUE_DIM);
    *head.at<int32_t>(slot, POSITIONS, 1) = head.position;
    const int64_t first = window ? std::max(header[1], slot + 1 - window) : header[1];
    for (int64_t start = first; start <= slot; start += SPAN)
      spans.push_back({head, lane, start, std::min(start + SPAN, slot + 1)});
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (size_t at = 0; at < spans.size(); ++at)
    attend(spans[at], query + spans[at].lane * GROUP * KEY_DIM, scale, window, softcap);

  std::fill_n(output, rows * heads * GROUP * VALUE_DIM, 0.0f);
  for (size_t first = 0, stop = 0; first < spans.size(); first = stop) {
    const int64_t lane = spans[first].lane;
    while (stop < spans.size() && spans[stop].lane == lane) ++stop;
    for (int member = 0; member < GROUP; ++member)
      merge(&spans[first], spans.data() + stop, member,
            sinks ? sinks[lane % heads * GROUP + member] : NO_LOGIT,
            output + (lane * GROUP + member) * VALUE_DIM);
  }
}
