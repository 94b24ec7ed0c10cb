// The forward pass of a layer of edges, in three forms: wide, narrow, and for a few samples.
#include "../binding.h"
#include "edges.h"
#include "narrow.h"
#include "panels.h"

namespace kan {
namespace {

struct ForwardArguments {
  LayerArguments layer;
  const void* bias;
  void* y;
};

template <class T>
void forward_wide(const Layer<T>& layer, const T* bias, T* y, Range all_samples,
                  Range all_outputs) {
  constexpr int L = kLanes<T>;
  PanelSums<T> panels(layer, all_samples.size(), all_outputs.size(), true);
  const int64_t chunk_size = panels.chunk_size;
  panels.for_each_tile(all_samples, all_outputs, [&](Range samples, Range outputs) {
    panels.sum(samples, outputs, [](Range, const T*) {});
    const T* const sums = panels.sums(0);
    const int64_t tile = panels.tile;
    for (int64_t b = 0; b < samples.size(); ++b) {
      T* row = y + (samples.begin + b) * layer.out;
      for (int64_t o = outputs.begin; o < outputs.end; o += chunk_size) {
        const int64_t width = min(chunk_size, round_up(outputs.end - o, L));
        const T* from = sums + (o - outputs.begin) * tile + b * width;
        for (int64_t at = o; at < o + width; at += L, from += L) {
          const int64_t lanes = outputs.end - at;
          store(row + at, bias ? load(from) + load(bias + at, lanes) : load(from), lanes);
        }
      }
    }
  });
}

template <class T>
void forward_narrow(const Layer<T>& layer, const T* bias, T* y, Range all_samples) {
  constexpr int L = kLanes<T>, kStride = kNarrowTile + 16;
  const TileReader<T> reader(layer, kNarrowTile, {0, layer.in}, true, false);
  const int64_t record_size = reader.record_size();
  Buffer<T> records(kNarrowTile / L * record_size), weights(table_room<T>(layer.rows));
  Buffer<T> totals(layer.out * kStride), sums(layer.out * kStride);

  all_samples.in_pieces(kNarrowTile, L, [&](Range samples) {
    const int64_t vectors = ceil_div(samples.size(), L);
    // Summing a group of inputs apart keeps the rounding error of wide layers down.
    Range{0, layer.in}.in_pieces(32, 1, [&](Range inputs) {
      T* into = inputs.begin == 0 ? totals.get() : sums.get();
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        reader.read(samples, i, records.get(), record_size);
        for (int64_t o = 0; o < layer.out; ++o) {
          layer.pack_edge(i, o, weights.get());
          T* column = into + o * kStride;
          const bool first = i == inputs.begin;
          const Vec<T> start = broadcast(bias && i == 0 ? bias[o] : T(0));
          for_edge_values(layer, weights.get(), records.get(), record_size, L, vectors,
                          [=](int64_t v, Vec<T> phi) {
                            store(column + v * L, phi + (first ? start : load(column + v * L)));
                          });
        }
      }
      for (int64_t o = 0; inputs.begin && o < layer.out; ++o) {
        for (int64_t at = o * kStride; at < o * kStride + vectors * L; at += L) {
          deposit(&totals[at], load(&sums[at]), L, true);
        }
      }
    });
    store_columns(totals.get(), kStride, samples.size(), layer.out, y + samples.begin * layer.out,
                  layer.out, false);
  });
}

// Too few samples to repay packing: read only the rows that they touch, where they lie.
template <class T, class Stored>
void forward_few(const Layer<T>& layer, const Stored* coefficients, const T* bias, T* y,
                 Range all_samples, Range outputs) {
  constexpr int L = kLanes<T>, kGroup = 16, kSamples = 64;
  const int64_t out = layer.out, tile = round_up(min(all_samples.size(), kSamples), L);
  const TileReader<T> reader(layer, tile, {0, layer.in}, true, false);
  const int64_t record_size = reader.record_size(), width = round_up(outputs.size(), L);
  // The fewest samples leave lanes empty: then those are better filled with inputs.
  const bool across = 2 * all_samples.size() <= min(layer.in, L);
  Buffer<T> records((across ? all_samples.size() : tile / L) * record_size);
  Buffer<T> sums(min(all_samples.size(), kSamples) * width);

  all_samples.in_pieces(tile, 1, [&](Range samples) {
    for (int64_t i = 0; i < layer.in; ++i) {
      if (!across) reader.read(samples, i, records.get(), record_size);
      for (int64_t b = 0; across && i % L == 0 && b < samples.size(); ++b) {
        const Points<T> all{layer.x, layer.factor, layer.base_x};
        reader.write_across(layer.knots + i * layer.knot_count,
                            all.from((samples.begin + b) * layer.in + i), layer.in - i,
                            &records[b * record_size]);
      }
      const bool starts_group = i % kGroup == 0,
                 ends_group = (i + 1) % kGroup == 0 || i + 1 == layer.in;
      const T* scale = layer.scale ? layer.scale + i * out : nullptr;
      const T* base_weight = layer.base_weight ? layer.base_weight + i * out : nullptr;
      for (int64_t b = 0; b < samples.size(); ++b) {
        const T* record = &records[across ? b * record_size + i % L : b / L * record_size + b % L];
        const Stored* rows = coefficients + (i * layer.count + window_start(record)) * out;
        T *sum = &sums[b * width], *row = y + (samples.begin + b) * out;
        const auto add_edges = [&](const int window, int64_t o,
                                   int64_t lanes) __attribute__((always_inline)) {
          Vec<T> phi{};
          KAN_UNROLL_4
          for (int j = 0; j < window; ++j) {
            phi += record[(1 + j) * L] * load_stored(rows + j * out + o, lanes);
          }
          if (scale) phi *= load(scale + o, lanes);
          if (base_weight) phi += record[(1 + window) * L] * load(base_weight + o, lanes);
          if (!starts_group) phi += load(sum + (o - outputs.begin));
          if (!ends_group) return store(sum + (o - outputs.begin), phi);
          if (i < kGroup && bias) phi += load(bias + o, lanes);
          deposit(row + o, phi, lanes, i >= kGroup);
        };
        int64_t o = outputs.begin;
        if (layer.window == 4) {
          for (; o + L <= outputs.end; o += L) add_edges(4, o, L);
        }
        for (; o < outputs.end; o += L) add_edges(layer.window, o, outputs.end - o);
      }
    }
  });
}

const char* edges_forward(const ForwardArguments& a) {
  return with_scalar(a.layer.scalar_bytes, [&](auto scalar) {
    using T = decltype(scalar);
    run_forward(Layer<T>(a.layer), static_cast<const T*>(a.bias), static_cast<T*>(a.y));
  });
}
KAN_EXPORT(edges_forward, ForwardArguments);

}  // namespace

template <class T>
void run_forward(const Layer<T>& layer, const T* bias, T* y) {
  constexpr int L = kLanes<T>, kChunk = 4 * L, kTile = 512;  // the units that tasks are cut in
  if (layer.batch == 0) return;
  const bool narrow = is_narrow(layer), few = layer.batch <= layer.count;
  // Threads that share samples repeat the basis, and those that share outputs repeat the packing.
  const int64_t threads = useful_threads(layer.threads, layer.cycles());
  const int64_t wanted = narrow ? 1 : ceil_div(threads, ceil_div(layer.batch, kTile));
  int64_t output_parts = max(1, min(wanted, layer.out / (layer.batch < 64 ? kChunk : 2 * kChunk)));
  int64_t sample_parts = min(threads / output_parts, ceil_div(layer.batch, L));
  sample_parts *=
      tasks_each(threads, layer.batch / sample_parts, PanelSums<T>::longest_tile(layer));
  if (layer.batch >= kTile / 2) output_parts *= tasks_each(threads, layer.out / output_parts, 512);

  run_tasks(sample_parts * output_parts, layer.threads, [&](int64_t task) {
    const Range samples = Range{0, layer.batch}.part(task / output_parts, sample_parts, L);
    const Range outputs = Range{0, layer.out}.part(task % output_parts, output_parts, kChunk);
    if (narrow) return forward_narrow(layer, bias, y, samples);
    if (!few) return forward_wide(layer, bias, y, samples, outputs);
    layer.with_coefficients(
        [&](const auto* stored) { forward_few(layer, stored, bias, y, samples, outputs); });
  });
}

template void run_forward(const Layer<float>&, const float*, float*);
template void run_forward(const Layer<double>&, const double*, double*);

}  // namespace kan
