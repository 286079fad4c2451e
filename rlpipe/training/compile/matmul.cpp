// A float32 matmul for small matrices. matmul.py says when it is used.

#include <atomic>
#include <utility>
#include <vector>

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace rlpipe {

using Vector = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vector::size();
constexpr int64_t MAX_DEPTH = 512;  // a panel of more rows would outgrow the cache
constexpr int64_t ROWS = 6, TASK_ROWS = 2 * ROWS;

int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// One matrix, or a batch of them.
struct Matrices {
  float* data;
  int32_t dtype;
  int64_t count, rows, columns, step, row_step, column_step;

  explicit Matrices(AtenTensorHandle tensor) {
    int64_t axes, *sizes, *steps;
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_dtype(tensor, &dtype);
    aoti_torch_get_dim(tensor, &axes);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &steps);
    count = axes == 3 ? sizes[0] : 1, rows = sizes[axes - 2], columns = sizes[axes - 1];
    step = steps[0], row_step = steps[axes - 2], column_step = steps[axes - 1];
  }

  float* at(int64_t matrix, int64_t row, int64_t column) const {
    return data + matrix * step + row * row_step + column * column_step;
  }
};

// Copy `width` columns into a panel with rows of WIDTH, padded with zeros.
template <int64_t WIDTH>
void fill(float* panel, const Matrices& from, int64_t matrix, int64_t column, int64_t width) {
  if (width < WIDTH) std::fill_n(panel, from.rows * WIDTH, 0.f);
  if (from.column_step == 1) {
    for (int64_t k = 0; k < from.rows; k++)
      for (int64_t j = 0; j < width; j += LANES)
        Vector::loadu(from.at(matrix, k, column + j), std::min(LANES, width - j)).store(panel + k * WIDTH + j);
    return;
  }
  for (int64_t j = 0; j < width; j += LANES)
    for (int64_t k = 0; k < from.rows; k += LANES)
      at::vec::transpose_mxn<float>(from.at(matrix, k, column + j), from.column_step, panel + k * WIDTH + j, WIDTH,
                                    std::min(LANES, width - j), std::min(LANES, from.rows - k));
}

// The loops over a tile are unrolled, so that its ROWS by VECTORS sums stay in registers.
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; index++)

template <int VECTORS>
void tile(const Matrices& out, const Matrices& left, const float* panel, int64_t panel_step, int64_t matrix,
          int64_t row, int64_t column) {
  Vector sums[ROWS][VECTORS];
  const float* factors[ROWS];
  EACH(i, ROWS) factors[i] = left.at(matrix, std::min(row + i, out.rows - 1), 0);
  EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] = Vector(0.f);
  for (int64_t k = 0; k < left.columns; k++, panel += panel_step)
    EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] =
        at::vec::fmadd(Vector(factors[i][k * left.column_step]), Vector::loadu(panel + j * LANES), sums[i][j]);
  EACH(i, ROWS) EACH(j, VECTORS) if (const int64_t at = column + j * LANES; row + i < out.rows && at < out.columns)
    sums[i][j].store(out.at(matrix, row + i, at), std::min(LANES, out.columns - at));
}

// A task is a few rows of one panel. Each thread starts on its own share of them and, since cores run at unequal
// speeds, then helps the others. Whoever does a task adds in the same order, and so gets the same bits.
template <int VECTORS>
void multiply(const Matrices& out, const Matrices& left, const Matrices& right) {
  constexpr int64_t WIDTH = VECTORS * LANES;
  const int64_t threads = omp_get_max_threads(), panels = parts(out.columns, WIDTH);
  const int64_t per_panel = parts(out.rows, TASK_ROWS), tasks = out.count * panels * per_panel;
  const int64_t share = parts(tasks, threads);
  struct alignas(64) Counter : std::atomic<int64_t> {};
  std::vector<Counter> taken(threads);
#pragma omp parallel
  {
    alignas(64) float copy[MAX_DEPTH * WIDTH];
    const float* copied = nullptr;
    for (int64_t offset = 0; offset < threads; offset++) {
      const int64_t owner = (omp_get_thread_num() + offset) % threads, end = std::min(tasks, (owner + 1) * share);
      for (int64_t task; (task = owner * share + taken[owner]++) < end;) {
        const int64_t matrix = task / per_panel / panels, first = task % per_panel * TASK_ROWS;
        const int64_t column = task / per_panel % panels * WIDTH, width = std::min(WIDTH, out.columns - column);
        const float* panel = right.at(matrix, 0, column);
        const bool in_place = right.column_step == 1 && width == WIDTH;
        if (!in_place && std::exchange(copied, panel) != panel) fill<WIDTH>(copy, right, matrix, column, width);
        for (int64_t row = first; row < std::min(first + TASK_ROWS, out.rows); row += ROWS)
          tile<VECTORS>(out, left, in_place ? panel : copy, in_place ? right.row_step : WIDTH, matrix, row, column);
      }
    }
  }
}

using Blas = int32_t(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle);

int32_t matmul(Blas blas, AtenTensorHandle result, AtenTensorHandle first_factor, AtenTensorHandle second_factor) {
  const Matrices out(result), left(first_factor), right(second_factor);
  const bool dense = out.column_step == 1 && (right.column_step == 1 || right.row_step == 1);
  if (left.dtype != aoti_torch_dtype_float32() || left.columns > MAX_DEPTH || !dense)
    return blas(result, first_factor, second_factor);
  (out.columns <= LANES ? multiply<1> : out.columns <= 2 * LANES ? multiply<2> : multiply<4>)(out, left, right);
  return 0;
}

}  // namespace rlpipe
