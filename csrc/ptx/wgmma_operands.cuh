// The operand lists of wgmma. An asm statement must spell them out, so they are built here 8
// or 16 columns at a time.
#pragma once

// clang-format off
#define MIRGEMM_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MIRGEMM_EIGHT(i) MIRGEMM_FOUR(i), MIRGEMM_FOUR(i + 4)

#define MIRGEMM_ACCUMULATORS_16 MIRGEMM_EIGHT(0)
#define MIRGEMM_ACCUMULATORS_32 MIRGEMM_ACCUMULATORS_16, MIRGEMM_EIGHT(8)
#define MIRGEMM_ACCUMULATORS_48 MIRGEMM_ACCUMULATORS_32, MIRGEMM_EIGHT(16)
#define MIRGEMM_ACCUMULATORS_64 MIRGEMM_ACCUMULATORS_48, MIRGEMM_EIGHT(24)
#define MIRGEMM_ACCUMULATORS_80 MIRGEMM_ACCUMULATORS_64, MIRGEMM_EIGHT(32)
#define MIRGEMM_ACCUMULATORS_96 MIRGEMM_ACCUMULATORS_80, MIRGEMM_EIGHT(40)
#define MIRGEMM_ACCUMULATORS_104 MIRGEMM_ACCUMULATORS_96, MIRGEMM_FOUR(48)
#define MIRGEMM_ACCUMULATORS_112 MIRGEMM_ACCUMULATORS_96, MIRGEMM_EIGHT(48)
#define MIRGEMM_ACCUMULATORS_128 MIRGEMM_ACCUMULATORS_112, MIRGEMM_EIGHT(56)
#define MIRGEMM_ACCUMULATORS_136 MIRGEMM_ACCUMULATORS_128, MIRGEMM_FOUR(64)
#define MIRGEMM_ACCUMULATORS_144 MIRGEMM_ACCUMULATORS_128, MIRGEMM_EIGHT(64)
#define MIRGEMM_ACCUMULATORS_152 MIRGEMM_ACCUMULATORS_144, MIRGEMM_FOUR(72)
#define MIRGEMM_ACCUMULATORS_160 MIRGEMM_ACCUMULATORS_144, MIRGEMM_EIGHT(72)
#define MIRGEMM_ACCUMULATORS_176 MIRGEMM_ACCUMULATORS_160, MIRGEMM_EIGHT(80)
#define MIRGEMM_ACCUMULATORS_192 MIRGEMM_ACCUMULATORS_176, MIRGEMM_EIGHT(88)
#define MIRGEMM_ACCUMULATORS_208 MIRGEMM_ACCUMULATORS_192, MIRGEMM_EIGHT(96)
#define MIRGEMM_ACCUMULATORS_224 MIRGEMM_ACCUMULATORS_208, MIRGEMM_EIGHT(104)
#define MIRGEMM_ACCUMULATORS_240 MIRGEMM_ACCUMULATORS_224, MIRGEMM_EIGHT(112)
#define MIRGEMM_ACCUMULATORS_256 MIRGEMM_ACCUMULATORS_240, MIRGEMM_EIGHT(120)

#define MIRGEMM_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MIRGEMM_SLOTS_32 MIRGEMM_SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MIRGEMM_SLOTS_48 MIRGEMM_SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MIRGEMM_SLOTS_64 MIRGEMM_SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MIRGEMM_SLOTS_80 MIRGEMM_SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MIRGEMM_SLOTS_96 MIRGEMM_SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MIRGEMM_SLOTS_104 MIRGEMM_SLOTS_96 ", %48, %49, %50, %51"
#define MIRGEMM_SLOTS_112 MIRGEMM_SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MIRGEMM_SLOTS_128 MIRGEMM_SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MIRGEMM_SLOTS_136 MIRGEMM_SLOTS_128 ", %64, %65, %66, %67"
#define MIRGEMM_SLOTS_144 MIRGEMM_SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MIRGEMM_SLOTS_152 MIRGEMM_SLOTS_144 ", %72, %73, %74, %75"
#define MIRGEMM_SLOTS_160 MIRGEMM_SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MIRGEMM_SLOTS_176 MIRGEMM_SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MIRGEMM_SLOTS_192 MIRGEMM_SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define MIRGEMM_SLOTS_208 MIRGEMM_SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define MIRGEMM_SLOTS_224 MIRGEMM_SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define MIRGEMM_SLOTS_240 MIRGEMM_SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define MIRGEMM_SLOTS_256 MIRGEMM_SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// Calls F(width, the slots of the first seven inputs, which follow the accumulators).
#define MIRGEMM_FOR_EACH_WIDTH(F) \
  F(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14", "%15", "%16") \
  F(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22", "%23", "%24") \
  F(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30", "%31", "%32") \
  F(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38", "%39", "%40") \
  F(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46", "%47", "%48") \
  F(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54", "%55", "%56") \
  F(104, "%52", "%53", "%54", "%55", "%56", "%57", "%58", "%59", "%60") \
  F(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62", "%63", "%64") \
  F(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70", "%71", "%72") \
  F(136, "%68", "%69", "%70", "%71", "%72", "%73", "%74", "%75", "%76") \
  F(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78", "%79", "%80") \
  F(152, "%76", "%77", "%78", "%79", "%80", "%81", "%82", "%83", "%84") \
  F(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86", "%87", "%88") \
  F(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94", "%95", "%96") \
  F(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102", "%103", "%104") \
  F(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110", "%111", "%112") \
  F(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118", "%119", "%120") \
  F(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126", "%127", "%128") \
  F(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134", "%135", "%136")
// clang-format on
