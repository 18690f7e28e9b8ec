cmake_minimum_required(VERSION 3.26)
project(jaxops VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

set(JAXOPS_CUDA AUTO CACHE STRING "CUDA kernels: ON, OFF, or AUTO to build them if nvcc is found")
option(JAXOPS_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${JAXOPS_WERROR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(cmake/Jaxlib.cmake)
include(cmake/Cuda.cmake)

# Drivers put an op's steps in order, and are compiled once for each platform.
set(drivers
    cuda/ops/attention/cached.cc
    cuda/ops/distances/pairwise.cc
    cuda/ops/knn/knn.cc
    cuda/ops/masks/count.cc
    cuda/ops/masks/scatter.cc
    cuda/ops/masks/select.cc
    cuda/ops/top_k/top_k.cc
    cuda/ops/umap/components.cc
    cuda/ops/umap/layout.cc
    cuda/ops/umap/memberships.cc
    cuda/ops/umap/smooth.cc)
# These may fuse multiplications with additions.
set(fused_cpu_sources
    cuda/ops/attention/backward_cpu.cc
    cuda/ops/attention/bias_cpu.cc
    cuda/ops/attention/decode_cpu.cc
    cuda/ops/attention/forward_cpu.cc
    cuda/ops/attention/matrix_cpu.cc
    cuda/ops/attention/tiles_cpu.cc
    cuda/ops/knn/filter_cpu.cc)
set(cpu_sources
    ${fused_cpu_sources}
    cuda/common/simd.cc
    cuda/common/threads.cc
    cuda/ops/attention/attention.cc
    cuda/ops/distances/distances_cpu.cc
    cuda/ops/knn/rows_cpu.cc
    cuda/ops/masks/count_cpu.cc
    cuda/ops/masks/fill_cpu.cc
    cuda/ops/masks/prefix_sum_cpu.cc
    cuda/ops/masks/scatter_cpu.cc
    cuda/ops/masks/select_cpu.cc
    cuda/ops/masks/tiles_cpu.cc
    cuda/ops/slices/assign_cpu.cc
    cuda/ops/slices/take_cpu.cc)
set(gpu_sources
    cuda/ops/attention/bias_gradient.cu
    cuda/ops/attention/coverage.cu
    cuda/ops/attention/decode.cu
    cuda/ops/attention/passes.cu
    cuda/ops/attention/portable_backward.cu
    cuda/ops/attention/portable_forward.cu
    cuda/ops/distances/distances.cu
    cuda/ops/knn/filter.cu
    cuda/ops/knn/rows.cu
    cuda/ops/masks/count.cu
    cuda/ops/masks/fill.cu
    cuda/ops/masks/prefix_sum.cu
    cuda/ops/masks/scatter.cu
    cuda/ops/masks/select.cu
    cuda/ops/slices/assign.cu
    cuda/ops/slices/take.cu)
set(hopper_sources
    cuda/ops/attention/hopper_backward.cu
    cuda/ops/attention/hopper_forward.cu)

nanobind_add_module(_jaxops_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
                    cuda/ffi/module.cc ${drivers} ${cpu_sources})
target_include_directories(_jaxops_core PRIVATE cuda)
target_include_directories(_jaxops_core SYSTEM PRIVATE ${JAXLIB_INCLUDE_DIR})
target_compile_definitions(_jaxops_core PRIVATE
    JAXOPS_VERSION="${PROJECT_VERSION}" JAXOPS_JAXLIB_VERSION="${JAXLIB_VERSION}")
# Without contraction, a sum has the same bits under every instruction set.
target_compile_options(_jaxops_core PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
set_source_files_properties(${fused_cpu_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(JAXOPS_HAS_CUDA)
  jaxops_add_gpu_code(_jaxops_core SOURCES ${gpu_sources} DRIVERS ${drivers} HOPPER ${hopper_sources})
endif()

install(TARGETS _jaxops_core LIBRARY DESTINATION .)
