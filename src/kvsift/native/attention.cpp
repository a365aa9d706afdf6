// Paged decode attention on a CPU, for float32 queries and KV heads of unequal lengths.
// attention/cpp_backend.py defines the constants, and cache/block_table.py describes the tables.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

namespace {

constexpr int LANES = 8;
constexpr int64_t SPAN = 256;  // Threads share out spans of this many slots, not whole heads.
constexpr float NO_LOGIT = -1e30f;
constexpr bool QUANTISED = !std::is_same_v<Stored, float>;
constexpr int PACKING = std::is_same_v<Stored, uint8_t> ? 2 : 1;  // A byte holds two 4-bit codes.
enum Part { KEYS, VALUES, POSITIONS, SCALES };

#include "vectors.h"

using Signed = std::conditional_t<QUANTISED, int8_t, float>;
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

// Returns LANES numbers of a stored key or value, from index `i` on.
template <int DIM>
inline Floats read(const Stored* vector, int i) {
  if constexpr (PACKING == 1) return load(reinterpret_cast<const Signed*>(vector) + i);
  const Floats bytes = load(reinterpret_cast<const int8_t*>(vector) + i % (DIM / 2));
  const Ints codes = (__builtin_convertvector(bytes, Ints) >> (i < DIM / 2 ? 0 : 4)) & 15;
  return __builtin_convertvector(codes, Floats) - 7.5f;
}

inline float sum(Floats x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

inline float scale_of(float exponent) {
  return std::exp2(exponent / STEPS_PER_OCTAVE - OCTAVE_OFFSET);
}

struct Head {
  const int64_t* blocks;
  int64_t position;

  template <class T>
  T* address(int64_t slot, Part part, int width) const {
    const int64_t block = blocks[slot / BLOCK_SIZE * ADDRESSES_PER_BLOCK + part];
    return reinterpret_cast<T*>(block) + slot % BLOCK_SIZE * width;
  }

  float scale(int64_t slot, Part part) const {
    return QUANTISED ? scale_of(address<int8_t>(slot, SCALES, 2)[part]) : 1.0f;
  }

  void write(int64_t slot, Part part, const float* vector, int dim) const {
    Stored* target = address<Stored>(slot, part, dim / PACKING);
    if (!QUANTISED) return void(std::memcpy(target, vector, dim * sizeof(float)));
    float largest = 0;
    for (int d = 0; d < dim; ++d) largest = std::max(largest, std::abs(vector[d]));
    const float octaves = std::log2(largest / float(LARGEST_CODE)) + OCTAVE_OFFSET;
    const float exponent = std::clamp(std::ceil(octaves * STEPS_PER_OCTAVE), -128.0f, 127.0f);
    const float step = scale_of(exponent);
    address<int8_t>(slot, SCALES, 2)[part] = exponent;
    const auto nibble = [&](int d) { return int(std::clamp(vector[d] / step + 8, 0.0f, 15.0f)); };
    for (int d = 0; d < dim / PACKING; ++d)
      target[d] = PACKING == 2 ? nibble(d) | nibble(d + dim / 2) << 4
                               : int(std::clamp(std::nearbyint(vector[d] / step), -127.0f, 127.0f));
  }
};

// A range of one head's slots, with each query's unnormalised softmax over them.
struct Span {
  Head head;
  int64_t row_head, start, stop;  // `row_head` indexes the batch's [rows, heads].
  float max_logit[GROUP], total[GROUP], weighted[GROUP][VALUE_DIM];
};

void attend(Span& span, const float* queries, float scale, int64_t window, float softcap) {
  const Head head = span.head;
  const int count = span.stop - span.start;
  float weights[GROUP][SPAN];
  std::fill_n(span.max_logit, GROUP, NO_LOGIT);
  for (int i = 0; i < count; ++i) {
    const int64_t slot = span.start + i;
    const Stored* key = head.address<Stored>(slot, KEYS, KEY_DIM / PACKING);
    for (int d = 0; d < VALUE_DIM / PACKING; d += 64 / sizeof(Stored))
      __builtin_prefetch(head.address<Stored>(slot, VALUES, VALUE_DIM / PACKING) + d, 0, 2);
    const bool masked =
        window && *head.address<int32_t>(slot, POSITIONS, 1) <= head.position - window;
    const float factor = scale * head.scale(slot, KEYS);
    for (int member = 0; member < GROUP; ++member) {
      Floats products = {};
      for (int d = 0; d < KEY_DIM; d += LANES)
        products += read<KEY_DIM>(key, d) * load(queries + member * KEY_DIM + d);
      float logit = sum(products) * factor;
      if (softcap) logit = std::tanh(logit / softcap) * softcap;
      weights[member][i] = masked ? -INFINITY : logit;
      span.max_logit[member] = std::max(span.max_logit[member], weights[member][i]);
    }
  }
  for (int member = 0; member < GROUP; ++member) {
    float* scores = weights[member];
    std::fill(scores + count, scores + (count + LANES - 1) / LANES * LANES, -INFINITY);
    Floats total = {}, weighted[VALUE_DIM / LANES] = {};
    for (int i = 0; i < count; i += LANES) {
      const Floats exponentials = exponential(load(scores + i) - span.max_logit[member]);
      std::memcpy(scores + i, &exponentials, sizeof exponentials);
      total += exponentials;
    }
    for (int i = 0; i < count; ++i) {
      const Stored* value = head.address<Stored>(span.start + i, VALUES, VALUE_DIM / PACKING);
      const float weight = scores[i] * head.scale(span.start + i, VALUES);
#pragma GCC unroll 16
      for (int d = 0; d < VALUE_DIM / LANES; ++d)
        weighted[d] += weight * read<VALUE_DIM>(value, d * LANES);
    }
    span.total[member] = sum(total);
    std::memcpy(span.weighted[member], weighted, sizeof weighted);
  }
}

// Combines the spans of one head by log-sum-exp, for one query of its group.
void merge(const Span* first, const Span* stop, int member, float sink, float* output) {
  float max_logit = sink;
  for (auto span = first; span < stop; ++span)
    max_logit = std::max(max_logit, span->max_logit[member]);
  float total = std::exp(sink - max_logit);
  for (auto span = first; span < stop; ++span) {
    const float share = std::exp(span->max_logit[member] - max_logit);
    total += share * span->total[member];
    for (int d = 0; d < VALUE_DIM; ++d) output[d] += share * span->weighted[member][d];
  }
  for (int d = 0; d < VALUE_DIM; ++d) output[d] /= total;
}

}  // namespace

struct Decode {
  const float *query, *key, *value;  // [rows, heads, GROUP, dim], and twice [rows, heads, dim]
  const float* sinks;                // [heads, GROUP], or null
  const int64_t* metadata;           // AttentionMetadata.describe gives this.
  float* output;                     // [rows, heads, GROUP, dim]
  int layer, rows, heads, window, threads;  // A window of 0 means none.
  float scale, softcap;                     // A soft cap of 0 means none.
};

// Appends each row's new key and value to its blocks, then attends.
extern "C" void decode(const Decode* call) {
  const int rows = call->rows, heads = call->heads, window = call->window;
  const int64_t *positions = call->metadata, *tables = positions + (1 + call->layer) * rows;
  std::vector<Span> spans;
  for (int64_t row_head = 0; row_head < rows * heads; ++row_head) {
    const int64_t row = row_head / heads;
    if (!tables[row]) continue;
    const int64_t* table = reinterpret_cast<int64_t*>(tables[row]);
    const int64_t* header = table + row_head % heads * HEADER_SIZE;
    const Head head{header + header[0], positions[row]};
    const int64_t slot = head.position + header[2];
    head.write(slot, KEYS, call->key + row_head * KEY_DIM, KEY_DIM);
    head.write(slot, VALUES, call->value + row_head * VALUE_DIM, VALUE_DIM);
    *head.address<int32_t>(slot, POSITIONS, 1) = head.position;
    const int64_t first = window ? std::max(header[1], slot + 1 - window) : header[1];
    for (int64_t start = first; start <= slot; start += SPAN)
      spans.push_back({head, row_head, start, std::min(start + SPAN, slot + 1)});
  }
#pragma omp parallel for schedule(dynamic) num_threads(call->threads)
  for (size_t i = 0; i < spans.size(); ++i)
    attend(spans[i], call->query + spans[i].row_head * GROUP * KEY_DIM, call->scale, window,
           call->softcap);

  std::fill_n(call->output, rows * heads * GROUP * VALUE_DIM, 0.0f);
  for (size_t first = 0, stop = 0; first < spans.size(); first = stop) {
    const int64_t row_head = spans[first].row_head;
    while (stop < spans.size() && spans[stop].row_head == row_head) ++stop;
    for (int member = 0; member < GROUP; ++member)
      merge(&spans[first], spans.data() + stop, member,
            call->sinks ? call->sinks[row_head % heads * GROUP + member] : NO_LOGIT,
            call->output + (row_head * GROUP + member) * VALUE_DIM);
  }
}
