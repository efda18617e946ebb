#include "octavo/pack_bits.h"

#include "sampling/checks.h"
#include "sampling/pack_bits_params.h"

namespace octavo {

void pack_bits(const PackBitsArgs& args, Stream stream) {
  static constexpr std::initializer_list<DType> kBitTypes = {DType::kBool, DType::kUInt8};
  const Tensor& bits = args.bits;
  const Checker check("pack_bits", bits.device);
  const bool segmented = args.indptr.present() || args.out_indptr.present();
  sampling::PackBitsParams params;
  if (bits.rank == 2 && !segmented) {
    check.input("bits", bits, kBitTypes, {kAny, kAny});
    check.output("out", args.out, {DType::kUInt8},
                 {bits.shape[0], ceil_div<int64_t>(bits.shape[1], 8)});
    params.num_rows = bits.shape[0];
  } else {
    check.input("bits", bits, kBitTypes, {kAny});
    check.output("out", args.out, {DType::kUInt8},
                 {segmented ? kAny : ceil_div<int64_t>(bits.shape[0], 8)});
    params.num_rows = 1;
  }
  if (segmented) {
    params.indptr = check.indices("indptr", args.indptr);
    if (params.indptr.size == 0) check.fail("indptr", "have at least one element", "none");
    params.out_indptr = check.indices("out_indptr", args.out_indptr, params.indptr.size);
  }
  params.bits = sampling::rows_of(bits);
  params.out = sampling::rows_of(args.out);
  params.row_bits = bits.shape[bits.rank - 1];
  params.row_bytes = args.out.shape[bits.rank - 1];
  params.high_bit_first = args.high_bit_first;
  sampling::run(check, params, sampling::cpu::pack_bits,
                [stream](const auto& p) { sampling::cuda::pack_bits(p, stream); });
}

}  // namespace octavo
