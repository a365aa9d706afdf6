// Attention of a few new tokens to keys and values that are mapped from the store, on a CPU.
// attention/stored.py defines the constants. Each lane of a vector is one query, so a key is read
// once for all of them, in the order in which it is stored, and the softmax needs no shuffles.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

// A block of STRIP keys or dimensions, by WIDEST vectors of queries, has its sums in registers.
#ifdef __AVX512F__
constexpr int LANES = 16, STRIP = 8;
#else
constexpr int LANES = 8, STRIP = 4;
#endif
constexpr int WIDEST = 3, ROWS = WIDEST * LANES;
constexpr int TILE = 32;  // So many keys and values, with their weights, stay in the first cache.
constexpr float NO_LOGIT = -1e30f;

#include "vectors.h"

// Some queries of one head, with their unnormalised softmax over a share of its keys.
struct Block {
  Floats queries[KEY_DIM][WIDEST], weighted[VALUE_DIM][WIDEST], max_logit[WIDEST], total[WIDEST];
  Ints last_key[WIDEST];  // The last key of the tail that each query may see.
};

// Adds `count` keys to a block. `first` is the first one's index in the tail, or is negative.
// Meanwhile it prefetches the next tile's keys, from `next`.
template <int WIDTH>
void add_tile(Block& block, const float* keys, const float* values, int count, int first,
              const float* next) {
  Floats weights[TILE][WIDTH], largest[WIDTH];
  std::copy_n(block.max_logit, WIDTH, largest);
  for (int start = 0; start < count; start += STRIP) {
    Floats sums[STRIP][WIDTH] = {};
    const float* strip = keys + start * KEY_DIM;
    float padded[STRIP * KEY_DIM];
    if (start + STRIP > count) {
      std::fill_n(padded, STRIP * KEY_DIM, 0.0f);
      std::copy_n(strip, (count - start) * KEY_DIM, padded);
      strip = padded;
    }
    for (int d = 0; d < KEY_DIM; ++d) {
      __builtin_prefetch(values + start * VALUE_DIM + d * STRIP * VALUE_DIM / KEY_DIM);
#pragma GCC unroll 8
      for (int key = 0; key < STRIP; ++key)
#pragma GCC unroll 3
        for (int v = 0; v < WIDTH; ++v)
          sums[key][v] += strip[key * KEY_DIM + d] * block.queries[d][v];
    }
#pragma GCC unroll 8
    for (int key = 0; key < STRIP; ++key)
#pragma GCC unroll 3
      for (int v = 0; v < WIDTH; ++v) {
        const Ints is_visible = block.last_key[v] >= first + start + key;
        const Floats logits = is_visible ? sums[key][v] : Floats{} - INFINITY;
        weights[start + key][v] = logits;
        largest[v] = logits > largest[v] ? logits : largest[v];
      }
  }
  Floats fading[WIDTH];
  for (int v = 0; v < WIDTH; ++v) {
    Floats total = {};
    for (int key = 0; key < count; ++key)
      total += weights[key][v] = exponential(weights[key][v] - largest[v]);
    fading[v] = exponential(block.max_logit[v] - largest[v]);
    block.max_logit[v] = largest[v];
    block.total[v] = block.total[v] * fading[v] + total;
  }
  for (int start = 0; start < VALUE_DIM; start += STRIP) {
    Floats sums[STRIP][WIDTH] = {};
    for (int key = 0; key < count; ++key) {
      __builtin_prefetch(next + (start * TILE + key * STRIP) * KEY_DIM / VALUE_DIM);
#pragma GCC unroll 8
      for (int d = 0; d < STRIP; ++d)
#pragma GCC unroll 3
        for (int v = 0; v < WIDTH; ++v)
          sums[d][v] += values[key * VALUE_DIM + start + d] * weights[key][v];
    }
#pragma GCC unroll 8
    for (int d = 0; d < STRIP; ++d)
#pragma GCC unroll 3
      for (int v = 0; v < WIDTH; ++v)
        block.weighted[start + d][v] = block.weighted[start + d][v] * fading[v] + sums[d][v];
  }
}

constexpr decltype(&add_tile<1>) ADD_TILE[] = {add_tile<1>, add_tile<2>, add_tile<3>};

}  // namespace

struct Attend {
  const float* queries;         // [heads, group, new, KEY_DIM]
  const char* const* segments;  // [count]: each segment's address
  const float *keys, *values;   // [heads, tail, dim]: what follows the segments, `new` included
  float* output;                // [new, heads, group, VALUE_DIM]
  int count, key_offset, value_offset;  // The offsets are this layer's in a segment, in bytes.
  int heads, group, fresh, tail, threads;
  float scale;
};

namespace {

// Attends from the rows at `first_row` to the segments from `start` to `stop`. The tail counts as
// the segment after the last.
void attend_to_share(const Attend& call, Block& block, int head, int first_row, int start,
                     int stop) {
  const int rows = std::min(ROWS, call.group * call.fresh - first_row);
  const float* queries = call.queries + (int64_t(head) * call.group * call.fresh + first_row) * KEY_DIM;
  std::fill_n(block.max_logit, WIDEST, Floats{} + NO_LOGIT);
  for (int row = 0; row < rows; ++row) {
    for (int d = 0; d < KEY_DIM; ++d)
      block.queries[d][row / LANES][row % LANES] = queries[row * KEY_DIM + d] * call.scale;
    block.last_key[row / LANES][row % LANES] = call.tail - call.fresh + (first_row + row) % call.fresh;
  }
  const auto part = [&](int segment, int offset, const float* in_tail, int64_t dim) {
    if (segment >= call.count) return in_tail + head * dim * call.tail;
    return reinterpret_cast<const float*>(call.segments[segment] + offset) + head * dim * SEGMENT_TOKENS;
  };
  for (int segment = start; segment < stop; ++segment) {
    const float* keys = part(segment, call.key_offset, call.keys, KEY_DIM);
    const float* values = part(segment, call.value_offset, call.values, VALUE_DIM);
    const int tokens = segment < call.count ? SEGMENT_TOKENS : call.tail;
    for (int first = 0; first < tokens; first += TILE) {
      const float* next = first + TILE < tokens
                              ? keys + (first + TILE) * KEY_DIM
                              : part(segment + 1, call.key_offset, call.keys, KEY_DIM);
      ADD_TILE[(rows - 1) / LANES](block, keys + first * KEY_DIM, values + first * VALUE_DIM,
                                   std::min(TILE, tokens - first),
                                   segment < call.count ? -TILE : first, next);
    }
  }
}

// Combines one query's shares by log-sum-exp.
void merge_shares(const Block* first, const Block* stop, int row, float* output) {
  const int v = row / LANES, lane = row % LANES;
  float max_logit = NO_LOGIT, total = 0, sums[VALUE_DIM] = {};
  for (auto block = first; block < stop; ++block)
    max_logit = std::max(max_logit, block->max_logit[v][lane]);
  for (auto block = first; block < stop; ++block) {
    const float share = std::exp(block->max_logit[v][lane] - max_logit);
    total += share * block->total[v][lane];
    for (int d = 0; d < VALUE_DIM; ++d) sums[d] += share * block->weighted[d][v][lane];
  }
  for (int d = 0; d < VALUE_DIM; ++d) output[d] = sums[d] / total;
}

}  // namespace

extern "C" void attend(const Attend* call) {
  const int rows = call->group * call->fresh, row_blocks = (rows + ROWS - 1) / ROWS;
  const int pieces = call->count + 1, shares = std::min(call->threads, pieces);
  std::vector<Block> blocks(call->heads * row_blocks * shares);
#pragma omp parallel for schedule(dynamic) num_threads(call->threads)
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int share = i % shares, first_row = i / shares % row_blocks * ROWS;
    attend_to_share(*call, blocks[i], i / shares / row_blocks, first_row, pieces * share / shares,
                    pieces * (share + 1) / shares);
  }
  for (int head = 0; head < call->heads; ++head)
    for (int row = 0; row < rows; ++row) {
      const Block* first = &blocks[(head * row_blocks + row / ROWS) * shares];
      const int64_t place = (row % call->fresh * call->heads + head) * call->group + row / call->fresh;
      merge_shares(first, first + shares, row % ROWS, call->output + place * VALUE_DIM);
    }
}
