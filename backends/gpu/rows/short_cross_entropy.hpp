#pragma once

// Cross-entropy over few classes, where the work for each row outweighs that for its elements. So as few lanes as
// possible share a row. Those would read global memory in scattered pieces, so a block first copies its rows, which are
// contiguous, to shared memory.

#include <bit>
#include <retape/backends/gpu/rows/softmax.hpp>
#include <retape/backends/gpu/small_divisor.hpp>

namespace retape::detail::gpu {

/// A block's rows in shared memory. If a row is an even number of packs wide, one pack of padding follows it, to avoid
/// bank conflicts.
template <class T>
struct RowTile {
  static constexpr int kBlock = 256, kPacksOfAThread = 4, kSize = kPackSize<T>;

  explicit RowTile(int row_width)
      : width(row_width),
        pitch(width % (2 * kSize) == 0 ? width + kSize : width),
        lane_bits(static_cast<int>(std::bit_width(static_cast<unsigned>((width - 1) / (kPacksOfAThread * kSize))))),
        packs_to_a_gap(pitch > width ? width / kSize : kBlock * kPacksOfAThread) {}

  constexpr int rows() const { return kBlock >> lane_bits; }

  /// `count` elements, from or to an aligned address.
  __device__ __forceinline__ void load(const T* from, int count) const {
    for (int pack = threadIdx.x; pack < count / kSize; pack += kBlock) copy_async(place(pack), from + pack * kSize);
    commit_copies();
    if (threadIdx.x < count % kSize) place(count / kSize)[threadIdx.x] = from[count / kSize * kSize + threadIdx.x];
  }
  __device__ __forceinline__ void store(T* to, int count) const {
    for (int pack = threadIdx.x; pack < count / kSize; pack += kBlock)
      store_pack(to + pack * kSize, load_pack<kSize>(place(pack)));
    if (threadIdx.x < count % kSize) to[count / kSize * kSize + threadIdx.x] = place(count / kSize)[threadIdx.x];
  }

  int width, pitch, lane_bits;
  SmallDivisor packs_to_a_gap;

 private:
  __device__ __forceinline__ T* place(int pack) const {
    int gaps = pack;
    packs_to_a_gap.divide(gaps);
    return dynamic_shared<T>() + (pack + gaps) * kSize;
  }
};

template <class T>
__global__ void RETAPE_LAUNCH_BOUNDS(RowTile<T>::kBlock, 8)
    short_cross_entropy(const CrossEntropy<T> loss, const RowTile<T> tile, std::int64_t rows) {
  await_previous_kernel();
  if (loss.presumed_unit && *loss.upstream == 1) return;
  const std::int64_t first = std::int64_t{blockIdx.x} * tile.rows();
  const auto present = static_cast<int>(std::min<std::int64_t>(rows - first, tile.rows()));
  tile.load(loss.inputs[0].data + first * tile.width, present * tile.width);

  const int lanes = 1 << tile.lane_bits, lane = threadIdx.x & (lanes - 1), own = threadIdx.x >> tile.lane_bits;
  const std::int64_t row = first + std::min(own, present - 1), target = loss.targets[row];
  const float weight = loss.factor != nullptr ? *loss.factor : 1;
  const float scale = loss.upstream != nullptr ? weight * loss.upstream[row * loss.upstream_stride] : weight;
  const bool counts = own < present && loss.counts(target);
  T* const x = dynamic_shared<T>() + own * tile.pitch;
  const auto for_each = [&](bool wanted, const auto& visit) {
#pragma unroll 4
    for (int column = wanted ? lane : tile.width; column < tile.width; column += lanes) visit(x[column]);
  };
  await_copies<0>();
  __syncthreads();

  Logits all = Logits::identity();
  float &maximum = all.exponentials.maximum, &total = all.exponentials.sum;
  for_each(counts, [&](T logit) { maximum = fmaxf(maximum, to_float(logit)); });
  maximum = warp_reduce(maximum, Max{}, lanes);
  for_each(counts, [&](T logit) { total += fast_exp(to_float(logit) - maximum); });
  total = warp_reduce(total, Sum{}, lanes);
  if (loss.smoothing > 0) {
    for_each(counts, [&](T logit) { all.sum += to_float(logit); });
    all.sum = warp_reduce(all.sum, Sum{}, lanes);
  }
  // The lane that holds the target finishes the row.
  const bool finishes = own < present && lane == (target & (lanes - 1));
  const float log_total = logf(total), log_p = finishes && counts ? to_float(x[target]) - maximum - log_total : 0;
  if (finishes && !counts && target != loss.ignore_index) loss.bad_target.report(target, loss.classes);
  if (finishes && loss.losses != nullptr) loss.losses[row] = counts ? loss.value(log_p, all, log_total) * weight : 0;
  if (loss.out.data == nullptr) return;

  const float slope = fast_reciprocal(total) * scale, floor = -loss.smoothing_each * scale;
  for_each(counts, [&](T& logit) { logit = from_float<T>(fast_exp(to_float(logit) - maximum) * slope + floor); });
  for_each(!counts, [](T& logit) { logit = T{}; });
  if (finishes && counts) x[target] = from_float<T>(loss.target_gradient(log_p) * scale);
  __syncthreads();
  tile.store(loss.out.data + first * tile.width, present * tile.width);
}

/// False, with nothing done, for rows that are long or not contiguous.
template <class T>
bool launch_short_cross_entropy(const CrossEntropy<T>& loss, std::int64_t rows) {
  constexpr std::size_t kLongestRow = 1024;
  const std::int64_t width = loss.classes;
  const auto is_dense = [&](const Matrix<T>& x) {
    return x.data == nullptr || (x.stride == width && is_aligned(x.data));
  };
  if (width * sizeof(T) > kLongestRow || !is_dense(loss.inputs[0]) || !is_dense(loss.out)) return false;
  const RowTile<T> tile(static_cast<int>(width));
  if (ceil_div(rows, tile.rows()) > kMaxBlocks) return false;
  context().kernel = "rows-short";
  launch(short_cross_entropy<T>,
         {.grid = ceil_div(rows, tile.rows()),
          .block = tile.kBlock,
          .shared_bytes = tile.rows() * tile.pitch * sizeof(T),
          .early = true},
         loss, tile, rows);
  return true;
}

}  // namespace retape::detail::gpu
