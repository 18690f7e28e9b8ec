// The enums, limits and sizes that Python shares with the kernels, by family. Python reads this
// table as CONSTANTS in jaxops/_core/native.py.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

#include "common/arena.h"
#include "common/float_type.h"
#include "ffi/bindings.h"
#include "fuse/constants.h"
#include "jit/compiled_kernel.h"
#include "trace/log.h"

namespace jaxops {

inline nanobind::dict FloatDtypes() {
  nanobind::list cpu, cuda;
  for (const FloatType type : kFloatTypes) {
    cpu.append(TraitsOf(type).name);
    if (TraitsOf(type).has_gpu_kernels) cuda.append(TraitsOf(type).name);
  }
  nanobind::dict by_platform;
  by_platform["cpu"] = cpu, by_platform["cuda"] = cuda;
  return by_platform;
}

inline nanobind::dict CoreConstants() {
  nanobind::dict constants;
  constants["scratch_alignment"] = Arena::kAlignment;
  return constants;
}

inline nanobind::dict JitConstants() {
  nanobind::dict constants;
  constants["max_grid_z"] = jit::kMaxGridZ;
  constants["pointer_bytes"] = sizeof(char*);
  return constants;
}

inline nanobind::dict FuseConstants() {
  nanobind::dict constants;
  constants["workers"] = fuse::kWorkers;
  constants["worker_warps"] = fuse::kWorkerWarps;
  constants["block_threads"] = fuse::kBlockThreads;
  constants["pack_bytes"] = fuse::kPackBytes;
  constants["alignment"] = fuse::kAlignment;
  constants["stage_barrier_bytes"] = fuse::kStageBarrierBytes;
  constants["progress_header_bytes"] = fuse::kProgressHeaderBytes;
  constants["norm_shared_bytes"] = fuse::kNormSharedBytes;
  constants["max_rows"] = fuse::kMaxRows;
  constants["half_group_columns"] = fuse::kHalfGroupColumns;
  constants["float_group_columns"] = fuse::kFloatGroupColumns;
  constants["unaligned_columns"] = fuse::kUnalignedColumns;

  nanobind::dict shifts;
  shifts["signals"] = fuse::kSignalsShift;
  shifts["pauses_prefetch"] = fuse::kPausesPrefetchShift;
  shifts["first_block"] = fuse::kFirstBlockShift;
  shifts["waits"] = fuse::kWaitsShift;
  shifts["length"] = fuse::kLengthShift;
  shifts["awaited_step"] = fuse::kAwaitedStepShift;
  shifts["buffer"] = fuse::kBufferShift;
  constants["shifts"] = shifts;
  return constants;
}

inline nanobind::dict TraceConstants() {
  static_assert(sizeof(fuse::TileRecord) == sizeof(trace::Entry), "the log stores both alike");
  nanobind::dict constants;
  constants["entry_bytes"] = sizeof(trace::Entry);
  constants["begin_label"] = static_cast<int64_t>(trace::Entry::kBeginLabel);

  nanobind::dict entry;
  entry["ticket"] = offsetof(trace::Entry, ticket);
  entry["label"] = offsetof(trace::Entry, label);
  entry["batch"] = offsetof(trace::Entry, batch);
  entry["nanoseconds"] = offsetof(trace::Entry, nanoseconds);
  constants["entry_offsets"] = entry;

  nanobind::dict tile;
  tile["sm"] = offsetof(fuse::TileRecord, sm);
  tile["wait_start"] = offsetof(fuse::TileRecord, wait_start);
  tile["work_start"] = offsetof(fuse::TileRecord, work_start);
  tile["end"] = offsetof(fuse::TileRecord, end);
  constants["tile_offsets"] = tile;
  return constants;
}

inline nanobind::dict Constants() {
  nanobind::dict constants;
  constants["core"] = CoreConstants();
  constants["float_dtypes"] = FloatDtypes();
  constants["attention"] = attention::Constants();
  constants["distances"] = distances::Constants();
  constants["knn"] = knn::Constants();
  constants["leiden"] = leiden::Constants();
  constants["masks"] = masks::Constants();
  constants["transformer"] = transformer::Constants();
  constants["umap"] = umap::Constants();
  constants["jit"] = JitConstants();
  constants["fuse"] = FuseConstants();
  constants["trace"] = TraceConstants();
  return constants;
}

}  // namespace jaxops
