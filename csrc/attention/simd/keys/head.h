// One head of one graph: packs its tensors for the matmuls, and computes its biased scores.
#pragma once

#include "../../../simd/dropout.h"
#include "../../../simd/transpose.h"
#include "../scores.h"
#include "matmul.h"

namespace gf::GF_NAMESPACE::keys {

constexpr Index whole_vectors(Index floats) { return ceil_div(floats, kLanes) * kLanes; }

// Hands out consecutive parts of one block of scratch memory.
class Floats {
 public:
  explicit Floats(Index count) : scratch_(sizeof(float) * count) {}

  float* take(Index count) {
    taken_ += count;
    return static_cast<float*>(scratch_.data()) + taken_ - count;
  }

 private:
  Scratch scratch_;
  Index taken_ = 0;
};

// A block of one head's pairs whose values lie at [r * pitch + j]. See factors.h.
struct PairRows {
  const Attention& problem;
  const AttentionTask& task;
  PairBlock block;
  Index pitch;

  template <class Step>
  GF_INLINE void for_each(const Step& step) const {
    const Index n = task.size, rows = block.rows, keys = block.keys, row_pitch = pitch;
    const Index column = task.first_head * problem.head_pitch, table_pitch = problem.table_pitch;
    block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
      for (Index r = 0; r < rows; ++r, ids += n) {
        for (Index j = 0; j < keys; j += kLanes) {
          step(r * row_pitch + j, [&](const float* table, float fill) GF_LAMBDA {
            Vec found = splat(fill);
            const auto gather = [&](int lane) GF_LAMBDA {
              found[lane] = table[column + ids[j + lane] * table_pitch];
            };
            if (j + kLanes <= keys) {
              unrolled<kLanes>(gather);
            } else {
              for (int lane = 0; lane < keys - j; ++lane) gather(lane);
            }
            return found;
          });
        }
      }
    });
  }

  // `table` starts at the task's head.
  GF_INLINE void add_to_table(const float* values, float* table, Index table_pitch) const {
    block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
      for (Index r = 0; r < block.rows; ++r, ids += task.size, values += pitch) {
        for (Index j = 0; j < block.keys; ++j) table[ids[j] * table_pitch] += values[j];
      }
    });
  }
};

class Head {
 public:
  Head(const Attention& problem, const AttentionTask& task)
      : problem_(problem), task_(task), dim_(problem.dim), pitch_(pitch_for(problem.dim)) {}

  Index pitch() const { return pitch_; }

  // The number of floats that `transpose` writes.
  Index transposed_size() const { return ceil_div(task_.size, kTileFloats) * kTileFloats * dim_; }

  template <class T>
  T* token(Rows<T> rows, Index row) const {
    return rows.data + (task_.first_token + row) * rows.stride + task_.first_head * dim_;
  }

  // A row's largest score. Its 1 / sum follows after all heads' largest scores.
  float* stats(Index row) const {
    return problem_.stats + (task_.first_token + row) * 2 * problem_.heads + task_.first_head;
  }

  // to[r * pitch() + d] = scale * from[row + r, head, d], and zeros up to a whole vector.
  __attribute__((noinline)) void pack(Rows<const float> from, Index row, Index rows, float* to,
                                      float scale = 1) const {
    const Index dim = dim_, pitch = pitch_;
    const float* at = token(from, row);
    for (Index r = 0; r < rows; ++r, to += pitch) {
      if (r + kAhead < rows) prefetch(at + (r + kAhead) * from.stride);
      if (dim % kLanes) store(to + dim / kLanes * kLanes, Vec{});
      copy(at + r * from.stride, dim, scale, to);
    }
  }

  // The inverse of pack, with a factor per row if `factors` is given.
  __attribute__((noinline)) void unpack(const float* from, Index row, Index rows, Rows<float> to,
                                        float scale = 1, const float* factors = nullptr) const {
    const Index dim = dim_, pitch = pitch_;
    float* const at = token(to, row);
    for (Index r = 0; r < rows; ++r, from += pitch) {
      if (r + kAhead < rows) prefetch(at + (r + kAhead) * to.stride);
      copy(from, dim, factors ? factors[r] * scale : scale, at + r * to.stride);
    }
  }

  // All of the graph's tokens as [panel, dim, kTileFloats]. The last token fills its vector.
  __attribute__((noinline)) void transpose(Rows<const float> from, float* to) const {
    const Index n = task_.size, dim = dim_, stride = from.stride;
    for (Index j = 0; j < n; j += kLanes) {
      const float* const at = token(from, j);
      float* const column = to + j / kTileFloats * kTileFloats * dim + j % kTileFloats;
      for (Index ahead = kLanes; ahead < std::min<Index>(2 * kLanes, n - j); ++ahead) {
        prefetch(at + ahead * stride);
      }
      if (j + kLanes > n || dim < 4) {
        const Index tokens = std::min<Index>(kLanes, n - j);
        for (Index d = 0; d < dim; ++d)
          store(column + d * kTileFloats, splat(at[(tokens - 1) * stride + d]));
        for (Index t = 0; t + 1 < tokens; ++t) {
          for (Index d = 0; d < dim; ++d) column[d * kTileFloats + t] = at[t * stride + d];
        }
        continue;
      }
      for (Index next = 0; next < dim; next += 4) {
        const Index d = std::min(next, dim - 4);
        Vec v[4];
        unrolled<4>([&](int i) GF_LAMBDA { v[i] = load_quads(at + i * stride + d, 4 * stride); });
        transpose_quads(v);
        unrolled<4>([&](int i) GF_LAMBDA { store(column + (d + i) * kTileFloats, v[i]); });
      }
    }
  }

  // The transposed tokens from `key` on, which must be a multiple of kTileFloats.
  Right columns(const float* transposed, Index key) const {
    return {transposed + key * dim_, kTileFloats, kTileFloats * dim_};
  }

  // The scores, from the block's packed queries and all transposed keys. The lanes past the last
  // key are masked. With a score factor, the dot products go to `products`, which may be `scores`
  // itself.
  template <bool kFactors>
  __attribute__((noinline)) void biased_scores(const PairRows& pairs, const float* q,
                                               const float* k, float* products,
                                               float* scores) const {
    const PairBlock& block = pairs.block;
    const Index pitch = pairs.pitch;
    if (kFactors && problem_.score_factor) {
      multiply(block.rows, block.keys, dim_, {q, pitch_, 1}, columns(k, block.key),
               Sums::onto(products, pitch, false));
      return scale_and_bias(pairs, problem_.score_factor, problem_.table, products, scores);
    }
    const Index n = task_.size, count = block.keys, step = problem_.table_pitch;
    const float* const column = problem_.table + task_.first_head * problem_.head_pitch;
    const Index ahead = block.row + 2 * block.rows <= n ? block.rows * n : 0;
    block.with_ids(problem_, task_, [&](const auto* ids) GF_LAMBDA {
      float* row = scores;
      for (Index r = 0; r < block.rows; ++r, ids += n, row += pitch) {
        for (Index j = 0; j < count; j += 64 / sizeof *ids)
          __builtin_prefetch(ids + ahead + j, 0, 2);
        store(row + whole_vectors(count) - kLanes, splat(-std::numeric_limits<float>::infinity()));
        step == 1 ? look_up(ids, count, column, 1, row) : look_up(ids, count, column, step, row);
      }
    });
    multiply(block.rows, count, dim_, {q, pitch_, 1}, columns(k, block.key),
             Sums::onto(scores, pitch));
  }

  // The dropout counters of a row's first keys from `key` on.
  GF_INLINE Bits counters(Index row, Index key) const {
    const Bits head = Bits{} + static_cast<std::uint32_t>(task_.first_head);
    return stream_keys(problem_.dropout, task_.first_token + row, head) +
           (lane_numbers() + static_cast<std::uint32_t>(key)) * kCounterStep;
  }

 private:
  static constexpr Index kAhead = 4;  // tokens

  GF_INLINE void prefetch(const float* token) const {
    for (Index d = 0; d < dim_; d += 16) __builtin_prefetch(token + d);
  }

  // Where vectors do not divide dim, the last overlaps the one before.
  static GF_INLINE void copy(const float* from, Index dim, float scale, float* to) {
    if (dim < kLanes) {
      for (Index d = 0; d < dim; ++d) to[d] = from[d] * scale;
      return;
    }
    for (Index d = 0; d + kLanes < dim; d += kLanes) store(to + d, load(from + d) * scale);
    store(to + dim - kLanes, load(from + dim - kLanes) * scale);
  }

  // Gathers lane by lane, which is no slower than a gather instruction, and often faster.
  template <class Id>
  static GF_INLINE void look_up(const Id* ids, Index count, const float* column, Index step,
                                float* to) {
    Index j = 0;
    for (; j + kLanes <= count; j += kLanes) {
      Vec biases{};
      unrolled<kLanes>([&](int lane) GF_LAMBDA { biases[lane] = column[ids[j + lane] * step]; });
      store(to + j, biases);
    }
    for (; j < count; ++j) to[j] = column[ids[j] * step];
  }

  const Attention& problem_;
  const AttentionTask& task_;
  Index dim_, pitch_;
};

}  // namespace gf::GF_NAMESPACE::keys
