// Dense arrays of any dtype, each in an allocation of exactly its size.
#pragma once

#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <random>
#include <vector>

#include "tests/cpu/guard_page_allocator.h"
#include "xla_ffi/common/dtype.h"

namespace jaxops::fuzz {

using Scalar = std::complex<double>;
using Scalars = std::vector<Scalar>;

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t NextBelow(int64_t bound) { return engine_() % bound; }
  bool IsOneIn(int64_t count) { return NextBelow(count) == 0; }
  // Small sizes are as likely as large ones.
  int64_t NextSize(int64_t max_size) {
    return NextBelow((max_size >> NextBelow(std::bit_width(uint64_t(max_size)))) + 1);
  }
  std::mt19937_64& engine() { return engine_; }

 private:
  std::mt19937_64 engine_;
};

inline bool IsComplex(DType type) { return type == DType::kC64 || type == DType::kC128; }

class Array {
 public:
  // Holds small integers, whose sums are exact in any order.
  Array(Random& random, DType type, int64_t size) : type_(type), bytes_(size * GetByteWidth(type)) {
    for (int64_t i = 0; i < size; ++i) {
      initial_values_.emplace_back(random.NextBelow(5) - 2,
                                   IsComplex(type) ? random.NextBelow(5) - 2 : 0);
      Store(i, initial_values_.back());
    }
  }

  // A NaN reveals a kernel that multiplies an operand by zero instead of skipping it.
  void MaybeInsertNans(Random& random) {
    if (initial_values_.empty() || (type_ != DType::kF32 && type_ != DType::kF64)) return;
    while (random.IsOneIn(3)) {
      const int64_t i = random.NextBelow(initial_values_.size());
      Store(i, initial_values_[i] = NAN);
    }
  }

  std::byte* data() { return bytes_.data(); }
  // The initial value of element `i`.
  Scalar operator[](int64_t i) const { return initial_values_[i]; }

  bool Matches(const Scalars& expected, double tolerance = 0) const {
    const double relative_tolerance = GetByteWidth(type_) == 2 ? 0x1p-8 : tolerance;
    for (size_t i = 0; i < expected.size(); ++i) {
      const Scalar actual = Load(i);
      if (std::isnan(actual.real()) && std::isnan(expected[i].real())) continue;
      if (actual != expected[i] &&
          !(abs(actual - expected[i]) <= relative_tolerance * abs(expected[i]))) {
        return false;
      }
    }
    return true;
  }

 private:
  template <class T>
  void Write(int64_t i, T value) {
    std::memcpy(&bytes_[i * sizeof(T)], &value, sizeof(T));
  }

  template <class T>
  T Read(int64_t i) const {
    return reinterpret_cast<const T*>(bytes_.data())[i];
  }

  void Store(int64_t i, Scalar value) {
    const auto bits = std::bit_cast<uint32_t>(float(value.real()));
    switch (type_) {
      case DType::kF16:
        return Write<uint16_t>(
            i, bits ? (bits >> 16 & 0x8000) | ((bits >> 23 & 0xff) - 112) << 10 : 0);
      case DType::kBF16:
        return Write<uint16_t>(i, bits >> 16);
      case DType::kF32:
        return Write<float>(i, value.real());
      case DType::kF64:
        return Write<double>(i, value.real());
      case DType::kC64:
        return Write(i, std::complex<float>(value));
      case DType::kC128:
        return Write(i, value);
      case DType::kS32:
        return Write<int32_t>(i, value.real());
      case DType::kS64:
        return Write<int64_t>(i, value.real());
    }
  }

  Scalar Load(int64_t i) const {
    switch (type_) {
      case DType::kF16: {
        const int bits = Read<uint16_t>(i);
        const double size =
            bits & 0x7fff ? std::ldexp(1024 + bits % 1024, (bits >> 10 & 31) - 25) : 0;
        return bits & 0x8000 ? -size : size;
      }
      case DType::kBF16:
        return std::bit_cast<float>(uint32_t{Read<uint16_t>(i)} << 16);
      case DType::kF32:
        return Read<float>(i);
      case DType::kF64:
        return Read<double>(i);
      case DType::kC64:
        return Read<std::complex<float>>(i);
      case DType::kC128:
        return Read<Scalar>(i);
      case DType::kS32:
        return Read<int32_t>(i);
      default:
        return Read<int64_t>(i);
    }
  }

  DType type_;
  std::vector<std::byte, GuardPageAllocator<std::byte>> bytes_;
  Scalars initial_values_;
};

}  // namespace jaxops::fuzz
