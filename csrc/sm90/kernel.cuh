// Composes the kernel that a catalogue entry describes.
#pragma once

#include <type_traits>

#include "epilogue/scale_bias.h"
#include "sm90/epilogue/fusion.cuh"
#include "sm90/epilogue/row_major.cuh"
#include "sm90/epilogue/swap_ab.cuh"
#include "sm90/gemm.cuh"
#include "sm90/layout.h"
#include "sm90/mainloop/bf16x3.cuh"
#include "sm90/mainloop/direct.cuh"
#include "sm90/mainloop/mixed_input.cuh"
#include "sm90/mainloop/promoting.cuh"
#include "sm90/mainloop/promoting_swap_ab.cuh"
#include "sm90/mainloop/quantizing.cuh"
#include "sm90/mainloop/scales/block.cuh"
#include "sm90/mainloop/scales/column.cuh"
#include "sm90/mainloop/scales/fine.cuh"
#include "sm90/mainloop/scales/none.cuh"
#include "sm90/mainloop/widening.cuh"
#include "sm90/producer/gathering.cuh"
#include "sm90/producer/quantizing.cuh"
#include "sm90/producer/tma.cuh"
#include "sm90/producer/unaligned.cuh"
#include "sm90/scheduler/grouped.cuh"
#include "sm90/scheduler/persistent.cuh"
#include "sm90/scheduler/split_k.cuh"
#include "sm90/scheduler/stream_k.cuh"

namespace mirgemm::sm90 {

// The type at the position of an enumerator.
template <auto kKind, typename First, typename... Others>
struct Pick : Pick<static_cast<int>(kKind) - 1, Others...> {};

template <auto kKind, typename First, typename... Others>
  requires(static_cast<int>(kKind) == 0)
struct Pick<kKind, First, Others...> : std::type_identity<First> {};

template <auto kKind, typename... Types>
using Picked = typename Pick<kKind, Types...>::type;

template <int kId>
struct Parts {
  static constexpr Kernel kKernel = kKernels[kId];
  static constexpr Layout kLayout{kKernel};

  using Shape = TileShape<kLayout.geometry>;

  using Scheduler = Picked<kKernel.scheduler,           //
                           PersistentScheduler<Shape>,  //
                           SplitKScheduler<Shape>,      //
                           StreamKScheduler<Shape>,     //
                           GroupedScheduler<Shape>>;

  using Producer = Picked<kKernel.producer,  //
                          TmaProducer<Scheduler, kLayout.producer>,
                          QuantizingProducer<Scheduler, kLayout.producer>,
                          UnalignedProducer<Scheduler, kLayout.producer>,
                          TmaProducer<Scheduler, kLayout.producer, TmaLoads::only_w>,
                          GatheringProducer<Scheduler, kLayout.producer>>;

  using GridScales = std::conditional_t<kKernel.is_fine(), FineScales<Shape, kLayout.scales>,
                                        BlockScales<Shape, kLayout.scales>>;
  using LoopScales = std::conditional_t<kKernel.w_is_transposed, ColumnScales<Shape>, GridScales>;
  using Scales = std::conditional_t<kKernel.scales_in_loop(), LoopScales, NoScales<Shape>>;

  // Block scales that come from memory are too much work for the plain loop.
  static constexpr bool kIsPlainLoop =
      Shape::kSwapAB &&
      (Scales::kExist ? kKernel.is_fine() || kKernel.quantizes() : Shape::kM <= 128);
  using Mainloop =
      Picked<kKernel.mainloop,
             std::conditional_t<kIsPlainLoop, SwapABPromotingMainloop<Producer, Scales>,
                                PromotingMainloop<Producer, Scales, kLayout.mainloop>>,
             MixedInputMainloop<Producer, Scales, kKernel.scaling>,  //
             WideningMainloop<Producer, Scales, kKernel.scaling, kLayout.mainloop>,
             QuantizingMainloop<Producer, Scales, kLayout.mainloop>,  //
             DirectMainloop<Producer, InOrder>,                       //
             DirectMainloop<Producer, PingPong>,                      //
             Bf16x3Mainloop<Producer>>;

  using Op =
      std::conditional_t<kKernel.scaling == Scaling::none, epilogue::Identity, epilogue::ScaleBias>;

  using Fusion =
      std::conditional_t<kKernel.fuses(), RowMajorFusion<Shape, !kKernel.is_grouped()>, NoFusion>;

  using Epilogue = std::conditional_t<
      Shape::kSwapAB, SwapABEpilogue<Scheduler, Op, kLayout.epilogue, Mainloop::kIsBankSensitive>,
      RowMajorEpilogue<Scheduler, Op, Fusion, kLayout.epilogue, Mainloop::kIsBankSensitive>>;

  using Composed = Gemm<Scheduler, Producer, Mainloop, Epilogue>;

  // The planner and the launch go by the layout.
  static_assert(Composed::kThreads == kLayout.warps * ptx::kWarpSize);
  static_assert(sizeof(typename Composed::SharedStorage) <= kLayout.shared_bytes);
  static_assert(!Shape::kDrawsTiles || Shape::kQueuedTiles > Producer::kStages + 2);
  static_assert(kKernel.blocks_per_sm == 1 || Shape::kConsumerWarps == kWarpgroupWarps);
};

template <int kId>
struct KernelOf : Parts<kId>::Composed {
  static constexpr int kMinBlocksPerSm = kKernels[kId].blocks_per_sm;
};

}  // namespace mirgemm::sm90
