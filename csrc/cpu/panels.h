// The forward pass of a layer with many samples, vectorised over outputs. A panel is a few inputs'
// weights for a chunk of outputs, packed so that they stay in the first-level cache.
#pragma once

#include "layer.h"

namespace kan {

template <class T>
class PanelSums {
  static constexpr int L = kLanes<T>;
  static constexpr int kMaxOutputs = 1024;  // per pass over the inputs

 public:
  // A fine grid needs a longer tile to repay its packing.
  static int64_t longest_tile(const Layer<T>& layer) {
    return max(512, min(16 * layer.rows, 2048));
  }

  // For a task of so many samples and outputs. Without `keep`, a chunk's sums may be overwritten as
  // soon as they have been handed over.
  PanelSums(const Layer<T>& layer, int64_t samples, int64_t outputs, bool keep);

  const int64_t tile, chunk_size;  // the most samples, and outputs, that are summed at once

  // Calls `body(samples, outputs)` on pieces of the task that `sum` can take.
  template <class Body>
  void for_each_tile(Range all_samples, Range all_outputs, Body body) const {
    all_outputs.in_pieces(kMaxOutputs / chunk_size * chunk_size, chunk_size, [&](Range outputs) {
      all_samples.in_pieces(tile, L, [&](Range samples) { body(samples, outputs); });
    });
  }

  // Sums over all inputs, without the bias. It hands each finished chunk to `use(chunk, sums)`, as
  // a row of whole vectors for each sample.
  template <class Use>
  void sum(Range samples, Range outputs, Use use) {
    Range{0, layer_.in}.in_pieces(group_, 1, [&](Range inputs) {
      for (int64_t n = 0; n < inputs.size(); ++n) {
        reader_.read(samples, inputs.begin + n, &records_[n * reader_.record_size()],
                     group_ * reader_.record_size());
      }
      for (int64_t o = outputs.begin; o < outputs.end; o += chunk_size) {
        const Range chunk{o, min(o + chunk_size, outputs.end)};
        add(samples.size(), inputs, chunk, outputs);
        if (inputs.end == layer_.in) use(chunk, sums(o - outputs.begin));
      }
    });
  }

  // The sums of the chunk that starts so many outputs in.
  T* sums(int64_t offset) const { return &sums_[keep_ ? offset * tile : 0]; }

 private:
  void add(int64_t samples, Range inputs, Range chunk, Range outputs);

  const Layer<T>& layer_;
  const int64_t group_;  // of inputs in a panel
  const bool keep_;
  const TileReader<T> reader_;
  Buffer<T> records_, weights_, sums_;
  Buffer<int32_t> offsets_;  // of a dense panel's rows among the records
  Prefetcher prefetcher_;
};

}  // namespace kan
