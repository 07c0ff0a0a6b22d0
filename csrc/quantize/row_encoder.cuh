// The end of each fused kernel: float32 values in registers become an Fp8Output.
#pragma once

#include "core/fused.h"
#include "cuda/launch.h"
#include "quantize/float_packet.cuh"
#include "quantize/reduce.cuh"
#include "quantize/row_split.h"

namespace mirgemm::gpu {

// The quantizing kernels are compiled for a 16-bit x, and an optional operand of the same type.
inline bool are_16_bit_twins(const Matrix& x, const Matrix& other) {
  return x.dtype != DType::f32 && (other.data == nullptr || other.dtype == x.dtype) &&
         has_aligned_packets(x) && has_aligned_packets(other);
}

inline LaunchShape launch_shape(const RowSplit& split, const DeviceInfo& device) {
  return {.blocks = split.blocks(),
          .threads = static_cast<int>(split.threads),
          .cluster_blocks = split.is_cluster ? static_cast<int>(split.parts) : 1,
          .starts_early = device.runs_sm90};
}

// `row_max` takes a thread's amax and returns its row's. Packets that a share lacks must be zeros.
template <int kPackets, typename RowMax>
__device__ inline void encode_share(const Floats (&values)[kPackets], const RowShare& share,
                                    const RowSplit& split, const Fp8Output& out, RowMax row_max) {
  Packet<DType::f32> packets[kPackets];
  float amaxes[kPackets];
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    packets[i] = Packet<DType::f32>::encode(values[i]);
    amaxes[i] = packets[i].amax();
  }

  // With the type known, its largest value is a constant.
  const ScaleRule rule{.pow2 = out.rule.pow2, .amax_limit = out.rule.amax_limit};
  auto* q = reinterpret_cast<Packet<DType::e4m3>*>(out.q) + (size_t{share.row} * share.row_packets);
  const auto store = [&](int i, float inverse) {
    if (share.has(i)) q[share.packet(i)] = packets[i].template quantized<DType::e4m3>(inverse);
  };

  if (split.group_lanes != 0) {
    // Two divisions cost as much as encoding a packet, so neighbouring lanes share out their
    // packets' scales.
    const float scale = rule.scale(lanes_max(amaxes, split.group_lanes));
    const float inverse = 1.0F / scale;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      store(i, kPackets == 1 ? inverse : __shfl_sync(ptx::kAllLanes, inverse, i, kPackets));
    }
    const uint32_t member = threadIdx.x & (split.group_lanes - 1);
    const uint32_t first_of_group = share.packet(member) - member;
    if (member < kPackets && first_of_group < share.row_packets) {
      out.scales.at_block(share.row, first_of_group >> (__ffs(split.group_lanes) - 1)) = scale;
    }
    return;
  }

  const bool is_given = out.given.data != nullptr;
  float amax = 0;
#pragma unroll
  for (const float of_packet : amaxes) amax = fmaxf(amax, of_packet);
  const float scale =
      is_given ? load_float(out.given.data, out.given.dtype, 0) : rule.scale(row_max(amax));
  const float inverse = 1.0F / scale;
#pragma unroll
  for (int i = 0; i < kPackets; ++i) store(i, inverse);
  if (share.first_packet == 0 && (!is_given || share.row == 0)) {
    out.scales.at_block(share.row, 0) = scale;
  }
}

}  // namespace mirgemm::gpu
