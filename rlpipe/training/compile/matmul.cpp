// A float32 matrix product with a fused bias and activation, for the small matrices of an update. See matmul.py.

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

// The loops over a tile are unrolled, so that its sums stay in registers.
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; index++)

namespace {

using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
// A tile has ROWS by WIDTH sums. A block of the right factor has at most DEPTH by COLUMNS, and fits in the L2 cache.
constexpr int64_t ROWS = 6, VECTORS = LANES / 4, WIDTH = VECTORS * LANES, DEPTH = 256, COLUMNS = 256;

int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }
int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }
Vector* vectors(const float* values) { return reinterpret_cast<Vector*>(const_cast<float*>(values)); }

enum Activation { NONE, RELU, GELU };

// As in rewrites.py, which supplies the fit.
inline Vector gelu(Vector values) {
  constexpr float end = CDF_END, above[] = {CDF_ABOVE}, below[] = {CDF_BELOW};
  const Vector limit = Vector{} + end, capped = values < limit ? values : limit;
  const Vector clamped = capped > -limit ? capped : -limit, squares = clamped * clamped;
  Vector top = Vector{} + above[0], bottom = Vector{} + below[0];
  EACH(power, 5) top = top * squares + above[power + 1], bottom = bottom * squares + below[power + 1];
  return values * (0.5f + clamped * top / bottom);
}

// A matrix, or a batch of them.
struct Matrices {
  float* data = nullptr;
  int64_t axes = 0, count = 0, rows = 0, columns = 0, step = 0, row_step = 0, column_step = 0;

  explicit Matrices(const AtenTensorHandle* tensor) {
    if (!tensor) return;
    int64_t *sizes, *steps;
    aoti_torch_get_data_ptr(*tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_dim(*tensor, &axes);
    aoti_torch_get_sizes(*tensor, &sizes);
    aoti_torch_get_strides(*tensor, &steps);
    count = axes == 3 ? sizes[0] : 1, rows = sizes[axes - 2], columns = sizes[axes - 1];
    step = steps[0], row_step = steps[axes - 2], column_step = steps[axes - 1];
  }

  bool is_dense() const { return !data || column_step == 1; }
  float* at(int64_t matrix, int64_t row, int64_t column) const {
    return data + matrix * step + row * row_step + column * column_step;
  }
};

// Transpose a square of LANES by LANES values into a panel. Each round interleaves the upper half with the lower.
inline void transpose(float* panel, const float* from, int64_t step) {
  using Places = int __attribute__((vector_size(4 * LANES)));
  Places low;
  EACH(lane, LANES) low[lane] = lane / 2 + lane % 2 * LANES;
  Vector square[LANES], next[LANES];
  EACH(i, LANES) square[i] = *vectors(from + i * step);
  EACH(round, __builtin_ctz(LANES)) {
    EACH(i, LANES) next[i] = __builtin_shuffle(square[i / 2], square[(i + LANES) / 2], low + i % 2 * LANES / 2);
    EACH(i, LANES) square[i] = next[i];
  }
  EACH(i, LANES) *vectors(panel + i * WIDTH) = square[i];
}

// Copy `depth` rows of `width` columns into panels of WIDTH columns each, padded with zeros.
void pack(float* panels, const float* from, int64_t row_step, int64_t column_step, int64_t depth, int64_t width) {
  const int64_t plain = column_step == 1 ? width / WIDTH : 0;
  for (int64_t k = 0; k < depth; k++)
    for (int64_t panel = 0; panel < plain; panel++)
      EACH(j, VECTORS) vectors(panels + (panel * depth + k) * WIDTH)[j] = vectors(from + k * row_step + panel * WIDTH)[j];
  width -= plain * WIDTH, from += plain * WIDTH, panels += plain * depth * WIDTH;
  for (; width > 0; width -= WIDTH, from += WIDTH * column_step, panels += depth * WIDTH) {
    int64_t k = 0;
    for (; width >= WIDTH && row_step == 1 && k + LANES <= depth; k += LANES)
      for (int64_t j = 0; j < WIDTH; j += LANES) transpose(panels + k * WIDTH + j, from + j * column_step + k, column_step);
    for (; k < depth; k++) {
      EACH(j, VECTORS) vectors(panels + k * WIDTH)[j] = Vector{};
      for (int64_t j = 0; j < least(width, WIDTH); j++) panels[k * WIDTH + j] = from[k * row_step + j * column_step];
    }
  }
}

struct Product {
  Matrices out, left, right, bias, gate;
  int64_t activation;

  // Add to a tile of `out` what the `depth` terms from `first` on contribute. After the last, apply the rest.
  // It is USED vectors wide. A WHOLE one has all WIDTH columns, side by side in the bias and the gate too.
  template <int STEP, int USED, bool WHOLE>
  __attribute__((noinline)) void tile(const float* const* factors, const float* panel, int64_t first, int64_t depth,
                                      int64_t matrix, int64_t row, int64_t column) const {
    float* const corner = out.at(matrix, row, column);
    const float *const biases = bias.at(matrix, row, column), *const gates = gate.at(matrix, row, column);
    Vector sums[ROWS][USED] = {};
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++, panel += WIDTH)
      EACH(i, ROWS) EACH(j, USED) sums[i][j] += (STEP == 1 ? factors[i][k] : factors[0][STEP * k + i]) * vectors(panel)[j];

    const int64_t rows = out.rows - row, columns = WHOLE ? WIDTH : out.columns - column;
    const auto load = [&](const float* from, const Matrices& layout, int i, int j) {
      if (WHOLE) return Vector(vectors(from + least(i, rows - 1) * layout.row_step)[j]);
      Vector some = {};
      for (int64_t lane = 0; i < rows && lane < least(LANES, columns - j * LANES); lane++)
        some[lane] = from[i * layout.row_step + (j * LANES + lane) * layout.column_step];
      return some;
    };
    if (first) EACH(i, ROWS) EACH(j, USED) sums[i][j] += load(corner, out, i, j);
    if (first + depth == left.columns) {
      if (bias.data) EACH(i, ROWS) EACH(j, USED) sums[i][j] += load(biases, bias, i, j);
      if (activation == GELU) EACH(i, ROWS) EACH(j, USED) sums[i][j] = gelu(sums[i][j]);
      if (activation == RELU) EACH(i, ROWS) EACH(j, USED) sums[i][j] = sums[i][j] < 0 ? 0 : sums[i][j];  // which keeps a NaN
      if (gate.data) EACH(i, ROWS) EACH(j, USED) sums[i][j] = load(gates, gate, i, j) <= 0 ? 0 : sums[i][j];
    }
    const int64_t step = out.row_step;
    EACH(i, ROWS) EACH(j, USED) if (i < rows) {
      const Vector sum = sums[i][j];
      if (columns >= (j + 1) * LANES) vectors(corner + i * step)[j] = sum;
      else for (int64_t at = j * LANES; at < columns; at++) corner[i * step + at] = sum[at % LANES];
    }
  }

  // Multiply ROWS rows of the left factor by a packed block. Their values lie STEP apart.
  template <int STEP>
  void strip(const float* panels, int64_t first, int64_t depth, int64_t matrix, int64_t row, int64_t column,
             int64_t end) const {
    float copy[DEPTH * STEP];
    const float* factors[ROWS];
    EACH(i, ROWS) factors[i] = left.at(matrix, least(row + i, out.rows - 1), first);
    if (STEP > 1) {  // in a transposed factor, they would evict each other from the cache
      const int64_t step = left.column_step;
      if (left.row_step == 1 && row + STEP <= out.rows)
        for (int64_t k = 0; k < depth; k++) {
          __builtin_memcpy(copy + STEP * k, factors[0] + k * step, 4 * STEP);
          __builtin_prefetch(factors[0] + k * step + 24, 0, 2);
        }
      else
        for (int64_t k = 0; k < depth; k++) EACH(i, ROWS) copy[STEP * k + i] = factors[i][k * step];
      factors[0] = copy;
    }
    const bool dense = bias.is_dense() && gate.is_dense();
    for (; column < end; column += WIDTH, panels += depth * WIDTH) {
      const auto fitting = dense && end - column >= WIDTH ? &Product::tile<STEP, VECTORS, true>
                           : end - column > LANES         ? &Product::tile<STEP, VECTORS, false>
                                                          : &Product::tile<STEP, 1, false>;
      (this->*fitting)(factors, panels, first, depth, matrix, row, column);
    }
  }

  // Each thread starts on its own share of the strips and, since cores run at unequal speeds, then helps the others.
  // Whoever does a strip adds in the same order, and so gets the same bits.
  void run() const {
    const int64_t threads = least(omp_get_max_threads(), 1 + out.count * out.rows * out.columns * left.columns / 100000);
    int64_t width = COLUMNS;  // narrower blocks keep many threads from all packing the same one
    while (width > WIDTH && threads * 128 > out.count * parts(out.columns, width) * (out.rows + 64)) width /= 2;
    const int64_t blocks = parts(out.columns, width), strips = parts(out.rows, ROWS);
    const int64_t tasks = out.count * blocks * strips, share = parts(tasks, threads);
    struct alignas(64) { int64_t count; } taken[threads];
    for (int64_t first = 0; first < left.columns; first += DEPTH) {
      for (auto& each : taken) each.count = 0;
#pragma omp parallel if (threads > 1)
      if (omp_get_thread_num() < threads) {
        alignas(64) float panels[DEPTH * COLUMNS];
        const int64_t depth = least(DEPTH, left.columns - first);
        for (int64_t offset = 0, packed = -1; offset < threads; offset++) {
          const int64_t owner = (omp_get_thread_num() + offset) % threads, end = least(tasks, (owner + 1) * share);
          for (int64_t task; (task = owner * share + __atomic_fetch_add(&taken[owner].count, 1, __ATOMIC_RELAXED)) < end;) {
            const int64_t block = task / strips, matrix = block / blocks, column = block % blocks * width;
            const int64_t wide = least(width, out.columns - column);
            if (packed != block) pack(panels, right.at(matrix, first, column), right.row_step, right.column_step, depth, wide);
            packed = block;
            const auto fitting = left.column_step == 1 ? &Product::strip<1> : &Product::strip<8>;
            (this->*fitting)(panels, first, depth, matrix, task % strips * ROWS, column, column + wide);
          }
        }
      }
    }
  }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_fused_matmul(AtenTensorHandle left, AtenTensorHandle right,
    AtenTensorHandle* bias, int64_t activation, AtenTensorHandle* gate, AtenTensorHandle* result) {
  const Matrices first(&left), second(&right);
  const int64_t sizes[] = {first.count, first.rows, second.columns}, steps[] = {sizes[1] * sizes[2], sizes[2], 1};
  const int64_t skipped = 3 - first.axes;
  if (const AOTITorchError error = aoti_torch_empty_strided(first.axes, sizes + skipped, steps + skipped,
          aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result))
    return error;
  Product{Matrices(result), first, second, Matrices(bias), Matrices(gate), activation}.run();
  return AOTI_TORCH_SUCCESS;
}
