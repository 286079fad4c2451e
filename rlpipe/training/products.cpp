// Small float32 matrix products. products.py says when they are used.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace rlpipe {

using Vector = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vector::size();
constexpr int64_t DEEPEST = 512;  // a panel of more rows would outgrow the cache
constexpr int64_t FEWEST_ROWS = 24;  // of a thread, which must repay its copy of the panels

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

// Copy `width` columns into rows of WIDTH, padded with zeros.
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

template <int ROWS, int VECTORS>
void multiply(const Matrices& out, const Matrices& left, const Matrices& right, int64_t matrix, int64_t first, int64_t end) {
  constexpr int64_t WIDTH = VECTORS * LANES;
  alignas(64) float panel[DEEPEST * WIDTH];
  for (int64_t column = 0; column < out.columns; column += WIDTH) {
    const int64_t width = std::min(WIDTH, out.columns - column);
    fill<WIDTH>(panel, right, matrix, column, width);
    for (int64_t row = first; row < end; row += ROWS) {
      Vector sums[ROWS][VECTORS];
      const float* factors[ROWS];
      EACH(i, ROWS) factors[i] = left.at(matrix, std::min(row + i, end - 1), 0);
      EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] = Vector(0.f);
      for (int64_t k = 0; k < left.columns; k++)
        EACH(i, ROWS) EACH(j, VECTORS) sums[i][j] = at::vec::fmadd(
            Vector(factors[i][k * left.column_step]), Vector::loadu(panel + k * WIDTH + j * LANES), sums[i][j]);
      EACH(i, ROWS) EACH(j, VECTORS) if (row + i < end && j * LANES < width)
        sums[i][j].store(out.at(matrix, row + i, column + j * LANES), std::min(LANES, width - j * LANES));
    }
  }
}

using Blas = int32_t(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle);

int32_t product(Blas blas, AtenTensorHandle result, AtenTensorHandle first_factor, AtenTensorHandle second_factor) {
  const Matrices out(result), left(first_factor), right(second_factor);
  const bool dense = out.column_step == 1 && (right.column_step == 1 || right.row_step == 1);
  if (left.dtype != aoti_torch_dtype_float32() || left.columns > DEEPEST || !dense)
    return blas(result, first_factor, second_factor);
#pragma omp parallel
  {
    // Threads split the rows as Inductor's loops do, so most values stay in one core's cache.
    const int64_t rows = out.count * out.rows, share = std::max(FEWEST_ROWS, (rows - 1) / omp_get_num_threads() + 1);
    for (int64_t row = share * omp_get_thread_num(), end = std::min(rows, row + share); row < end;) {
      const int64_t first = row % out.rows, taken = std::min(out.rows - first, end - row);
      (out.columns <= LANES ? multiply<8, 1> : out.columns <= 2 * LANES ? multiply<8, 2> : multiply<6, 4>)(
          out, left, right, row / out.rows, first, first + taken);
      row += taken;
    }
  }
  return 0;
}

}  // namespace rlpipe
