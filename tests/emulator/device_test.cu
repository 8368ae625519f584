// Runs on every backend, so a GPU confirms the emulator's semantics of each function.
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "kernels/common/reciprocal.h"
#include "kernels/device/device.h"
#include "reference/numerics/minifloat.h"
#include "reference/numerics/special_functions.h"
#include "tests/emulator/backend.h"

namespace lanecheck::testing {
namespace {

constexpr int kExchangeCount = 7;

__global__ void exchange_values(int width, int* out) {
  const auto full_mask = ~decltype(__ballot_sync(0, 0)){0};
  const int thread = threadIdx.x;
  out += thread * kExchangeCount;
  out[0] = device::shuffle(thread, thread + 5, width);
  out[1] = device::shuffle_xor(thread, 9, width);
  out[2] = __shfl_up_sync(full_mask, thread, 3, width);
  out[3] = __shfl_down_sync(full_mask, thread, 3, width);
  out[4] = __shfl_xor_sync(full_mask, thread * 0x100000001LL, 1) >> 32;
  out[5] = __ballot_sync(full_mask, thread % 3 == 0) >> (warpSize - 4);
  out[6] = __shfl_xor_sync(full_mask, thread, 32);
}

TEST_CASE("shuffles and ballots follow the programming guide") {
  for (const char* target : {"sm90", "gfx942"}) {
    Backend gpu(target);
    const int wave_size = gpu.device.wave_size;
    for (int width = 1; width <= wave_size; width *= 2) {
      int* out = gpu.allocate_zeros<int>(128 * kExchangeCount);
      device::launch(exchange_values, {1, 128, 0, gpu.stream}, width, out);
      std::vector<int> expected;
      for (int thread = 0; thread < 128; ++thread) {
        const int start = thread / width * width;
        int last_votes = 0;
        for (int i = 0; i < 4; ++i)
          last_votes |= (((thread / wave_size + 1) * wave_size - 4 + i) % 3 == 0) << i;
        expected.insert(
            expected.end(),
            {start + (thread + 5) % width, (thread ^ 9) < start + width ? thread ^ 9 : thread,
             thread - 3 >= start ? thread - 3 : thread, thread + 3 < start + width ? thread + 3 : thread,
             thread ^ 1, last_votes, wave_size == 64 ? thread ^ 32 : thread});
      }
      CHECK(gpu.download(out, expected.size()) == expected);
    }
  }
}

__global__ void evaluate_scalar_functions(const float* in, uint32_t* out) {
  const float zero = in[0], minus_zero = in[1], nan = in[2], x = in[3];
  const uint32_t results[] = {
      __float_as_uint(fmaxf(zero, minus_zero)),
      __float_as_uint(fmaxf(minus_zero, zero)),
      __float_as_uint(fminf(zero, minus_zero)),
      __float_as_uint(fminf(minus_zero, zero)),
      __float_as_uint(fmaxf(nan, x)),
      __float_as_uint(fminf(x, nan)),
      __byte_perm(0x33221100, 0x77665544, 0x0572),
      __umulhi(0x80000001, 6),
      static_cast<uint32_t>(__clz(0) + __popc(0xf1)),
      device::pack_f16x2(x, nan),
      device::pack_bf16x2(x, minus_zero),
      __float_as_uint(device::f16_to_float(0x4200) * device::bf16_to_float(0xc000)),
      __float_as_uint(device::approximate_ex2(x)),
      __float_as_uint(device::approximate_rcp(x)),
      __float_as_uint(device::approximate_rsqrt(x)),
  };
  for (const uint32_t result : results) *out++ = result;
}

uint32_t get_bits(float x) { return std::bit_cast<uint32_t>(x); }

TEST_CASE("scalar functions give the GPU's bits") {
  Backend gpu;
  const std::vector<uint32_t> expected{0,
                                       0,
                                       0x80000000,
                                       0x80000000,
                                       get_bits(1.5F),
                                       get_bits(1.5F),
                                       0x00557722,
                                       3,
                                       37,
                                       0x7fff3e00,
                                       0x80003fc0,
                                       get_bits(-6.0F),
                                       get_bits(approximate_ex2(1.5F)),
                                       get_bits(approximate_rcp(1.5F)),
                                       get_bits(approximate_rsqrt(1.5F))};
  uint32_t* out = gpu.allocate_zeros<uint32_t>(expected.size());
  device::launch(evaluate_scalar_functions, {1, 1, 0, gpu.stream},
                 gpu.upload<float>({0.0F, -0.0F, NAN, 1.5F}), out);
  CHECK(gpu.download(out, expected.size()) == expected);
}

// Per input: the software conversion's code, then the pair (input, -input). Per code: both widenings.
template <lc_dtype Format>
__global__ void convert_fp8(const float* in, uint32_t* narrowed, uint32_t* widened) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  narrowed[i] = device::software_narrow_fp8<Format>(in[i]) << 16 | device::pack_fp8x2(Format, in[i], -in[i]);
  if (blockIdx.x != 0) return;
  const float2 pair = device::unpack_fp8x2(Format, i | (255 - i) << 8);
  widened[3 * i] = __float_as_uint(device::software_widen_fp8<Format>(i));
  widened[3 * i + 1] = __float_as_uint(pair.x);
  widened[3 * i + 2] = __float_as_uint(pair.y);
}

template <lc_dtype Format, class T>
void check_fp8() {
  // Every code and midpoint of every format has 16 zero bits at the end. Their neighbours come too.
  std::vector<float> in;
  std::vector<uint32_t> narrowed;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t low : {0U, 1U, 0xffffU}) {
      const auto x = std::bit_cast<float>(high << 16 | low);
      in.push_back(x);
      narrowed.push_back(narrow<T>(x, Overflow::saturate).bits * 0x10001U |
                         narrow<T>(-x, Overflow::saturate).bits << 8);
    }
  }
  std::vector<uint32_t> widened;
  for (int code = 0; code < 256; ++code) {
    for (const int source_code : {code, code, 255 - code})
      widened.push_back(get_bits(widen(T{static_cast<uint8_t>(source_code)})));
  }
  Backend gpu;
  uint32_t* narrowed_out = gpu.allocate_zeros<uint32_t>(narrowed.size());
  uint32_t* widened_out = gpu.allocate_zeros<uint32_t>(widened.size());
  device::launch(convert_fp8<Format>, {dim3(in.size() / 256), 256, 0, gpu.stream}, gpu.upload(in),
                 narrowed_out, widened_out);
  CHECK(gpu.download(narrowed_out, narrowed.size()) == narrowed);
  CHECK(gpu.download(widened_out, widened.size()) == widened);
}

TEST_CASE("FP8 conversions, native and in software, equal the reference's") {
  SUBCASE("e4m3fn") { check_fp8<LC_E4M3FN, E4M3FN>(); }
  SUBCASE("e5m2") { check_fp8<LC_E5M2, E5M2>(); }
  SUBCASE("e4m3fnuz") { check_fp8<LC_E4M3FNUZ, E4M3FNUZ>(); }
  SUBCASE("e5m2fnuz") { check_fp8<LC_E5M2FNUZ, E5M2FNUZ>(); }
}

struct Quotient {
  float value;
  float scale;
};

__global__ void multiply_by_reciprocals(const Quotient* quotients, unsigned count, float* products) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) products[i] = kernels::Reciprocal(quotients[i].scale).multiply(quotients[i].value);
}

std::vector<Quotient> make_critical_quotients() {
  std::vector<Quotient> quotients;
  // Every f16 significand, with the scales that take it next to a midpoint of each FP8 significand.
  for (int significand = 1024; significand < 2048; ++significand) {
    for (int midpoint = 1; midpoint < 32; midpoint += 2) {
      for (const int exponent : {-136, -20, 100}) {
        const float value = std::ldexp(static_cast<float>(significand), exponent);
        const auto scale_bits = std::bit_cast<int32_t>(value / (static_cast<float>(midpoint) * 0x1p-10F));
        for (int distance = -2; distance <= 2; ++distance)
          quotients.push_back({value, std::bit_cast<float>(scale_bits + distance)});
      }
    }
  }
  // Zeros, subnormals, infinities and NaNs of both signs, and scales at the ends of the range.
  using Limits = std::numeric_limits<float>;
  for (const float scale : {0.0F, Limits::denorm_min(), 0x1.8p-135F, Limits::min(), 0.3F, 1.0F, 1.7F,
                            Limits::max(), Limits::infinity()}) {
    for (uint32_t bits = 0; bits < 0x10000; bits += 8)
      quotients.push_back({widen(BF16{static_cast<uint16_t>(bits)}), scale});
  }
  return quotients;
}

template <class... T>
bool have_same_codes(float a, float b) {
  return ((narrow<T>(a, Overflow::saturate).bits == narrow<T>(b, Overflow::saturate).bits) && ...);
}

TEST_CASE("multiplying by a Reciprocal gives the FP8 codes of the IEEE quotient") {
  const std::vector<Quotient> quotients = make_critical_quotients();
  const auto count = static_cast<unsigned>(quotients.size());
  Backend gpu;
  float* out = gpu.allocate_zeros<float>(count);
  device::launch(multiply_by_reciprocals, {count / 256 + 1, 256, 0, gpu.stream}, gpu.upload(quotients), count,
                 out);
  const std::vector<float> products = gpu.download(out, count);
  std::vector<unsigned> mismatches;
  for (unsigned i = 0; i < count; ++i) {
    if (!have_same_codes<E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ>(products[i],
                                                           quotients[i].value / quotients[i].scale))
      mismatches.push_back(i);
  }
  CHECK(mismatches == std::vector<unsigned>{});
}

struct alignas(16) Factors {
  uint16_t a[16][16];
  uint16_t a_by_column[16][16];
  uint16_t b[16][8];
  uint16_t b_by_column[8][16];
};

enum class LoadMethod { scalar, ldmatrix, ldmatrix_trans };

// c (16, 8) += a (16, 16) * b (16, 8). The scalar loads' indices are those of the PTX manual's figures.
template <lc_dtype Type>
__global__ void multiply_matrices(const Factors* factors, LoadMethod load_method, float* c) {
  __shared__ Factors s;
  const int lane = threadIdx.x;
  for (size_t offset = 16 * lane; offset < sizeof s; offset += 16 * 32) {
    device::copy_async_16(reinterpret_cast<char*>(&s) + offset,
                          reinterpret_cast<const char*>(factors) + offset, true);
  }
  device::copy_async_commit();
  device::copy_async_wait<0>();
  __syncwarp();

  const int group = lane / 4;
  const int pair = lane % 4 * 2;
  uint32_t a[4];
  uint32_t b[2];
  if (load_method == LoadMethod::scalar) {
    for (int i = 0; i < 4; ++i) {
      const uint16_t* row = s.a[group + (i == 1 || i == 3 ? 8 : 0)] + pair + (i >= 2 ? 8 : 0);
      a[i] = row[0] | row[1] << 16;
    }
    for (int i = 0; i < 2; ++i) b[i] = s.b[pair + 8 * i][group] | s.b[pair + 8 * i + 1][group] << 16;
  } else if (load_method == LoadMethod::ldmatrix) {
    device::ldmatrix_x4(a, &s.a[lane % 16][lane / 16 * 8]);
    device::ldmatrix_x2(b, &s.b_by_column[lane % 8][lane / 8 % 2 * 8]);
  } else {
    device::ldmatrix_x4_trans(a, &s.a_by_column[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]);
    device::ldmatrix_x2_trans(b, &s.b[lane % 16][0]);
  }

  float d[4];
  for (int i = 0; i < 4; ++i) d[i] = c[(group + i / 2 * 8) * 8 + pair + i % 2];
  device::mma_m16n8k16<Type>(d, a, b);
  for (int i = 0; i < 4; ++i) c[(group + i / 2 * 8) * 8 + pair + i % 2] = d[i];
}

template <lc_dtype Type, class T>
void check_mma() {
  // Small integers make every sum exact, so only the layout is under test.
  std::minstd_rand random(7);  // NOLINT(bugprone-random-generator-seed): tests must be repeatable.
  const auto draw_integer = [&] { return static_cast<float>(random() % 61) - 30; };
  Factors f{};
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) f.a[row][k] = f.a_by_column[k][row] = narrow<T>(draw_integer()).bits;
    for (int column = 0; column < 8; ++column)
      f.b[k][column] = f.b_by_column[column][k] = narrow<T>(draw_integer()).bits;
  }
  std::vector<float> before(16 * 8);
  std::vector<float> after(16 * 8);
  for (int i = 0; i < 16 * 8; ++i) {
    after[i] = before[i] = draw_integer();
    for (int k = 0; k < 16; ++k) after[i] += widen(T{f.a[i / 8][k]}) * widen(T{f.b[k][i % 8]});
  }
  Backend gpu;
  for (const LoadMethod load_method :
       {LoadMethod::scalar, LoadMethod::ldmatrix, LoadMethod::ldmatrix_trans}) {
    CAPTURE(load_method);
    float* c = gpu.upload(before);
    device::launch(multiply_matrices<Type>, {1, 32, 0, gpu.stream}, gpu.upload<Factors>({f}), load_method, c);
    CHECK(gpu.download(c, after.size()) == after);
  }
}

TEST_CASE("mma and ldmatrix have PTX's fragment layouts") {
  if (std::string(Backend().device.target) == "sm75") {
    MESSAGE("not run: this GPU has no mma.m16n8k16");
    return;
  }
  SUBCASE("f16") { check_mma<LC_F16, F16>(); }
  SUBCASE("bf16") { check_mma<LC_BF16, BF16>(); }
}

struct Addition {
  const int* amount;
  int factor;
  int* total;
};

__global__ void add_to_total(const __grid_constant__ Addition addition) {
  device::allow_next_launch();
  device::wait_for_previous_launch();
  atomicAdd(addition.total, *addition.amount * addition.factor);
}

TEST_CASE("a graph replays frozen arguments on current memory") {
  Backend gpu;
  int* amount = gpu.upload<int>({1});
  int* total = gpu.allocate_zeros<int>(1);
  Addition addition{amount, 1, total};
  require_success(gpu.runtime.begin_capture());
  CHECK(device::fits(add_to_total, 3, 0));
  device::launch(add_to_total, {2, 3, 0, gpu.stream}, addition);
  addition.factor = 10;
  device::launch(add_to_total, {.grid = 1, .block = 1, .stream = gpu.stream, .overlap_previous = true},
                 addition);
  addition.factor = 1000;
  require_success(gpu.runtime.end_capture());
  CHECK(gpu.download(total, 1)[0] == 0);

  double seconds = 0;
  require_success(gpu.runtime.replay(&seconds));
  CHECK(seconds > 0);
  CHECK(gpu.download(total, 1)[0] == 16);
  const int two = 2;
  require_success(gpu.runtime.upload(amount, &two, sizeof two));
  require_success(gpu.runtime.replay(&seconds));
  CHECK(gpu.download(total, 1)[0] == 48);

  require_success(gpu.runtime.begin_capture());
  device::launch(add_to_total, {1, 1, 0, gpu.stream}, addition);
  require_success(gpu.runtime.end_capture());
  require_success(gpu.runtime.replay(&seconds));
  CHECK(gpu.download(total, 1)[0] == 2048);
}

__global__ void pass_through_shared(size_t offset, int* out) {
  if (threadIdx.x == 0) device::dynamic_shared()[offset] = 42;
  __syncthreads();
  if (threadIdx.x == blockDim.x - 1) *out = device::dynamic_shared()[offset];
}

TEST_CASE("a launch gets all the shared memory that fits, and a failed one is reported once") {
  Backend gpu;
  const size_t max_shared_bytes = gpu.device.shared_memory_bytes;
  int* out = gpu.allocate_zeros<int>(1);
  CHECK(device::fits(pass_through_shared, 1024, max_shared_bytes));
  CHECK_FALSE(device::fits(pass_through_shared, 1025, max_shared_bytes));
  CHECK_FALSE(device::fits(pass_through_shared, 1024, max_shared_bytes + 1));
  device::launch(pass_through_shared, {1, 1024, max_shared_bytes, gpu.stream}, max_shared_bytes - 1, out);
  CHECK(gpu.download(out, 1)[0] == 42);

  for (const device::LaunchShape& shape : {device::LaunchShape{1, 32, max_shared_bytes + 1, gpu.stream},
                                           device::LaunchShape{dim3(1, 65536), 32, 1, gpu.stream}}) {
    device::launch(pass_through_shared, shape, size_t{0}, out);
    device::launch(pass_through_shared, {1, 32, 1, gpu.stream}, size_t{0}, out);
    CHECK(gpu.runtime.synchronize() != nullptr);
    CHECK(gpu.runtime.synchronize() == nullptr);
  }
}

}  // namespace
}  // namespace lanecheck::testing
