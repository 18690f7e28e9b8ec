cmake_minimum_required(VERSION 3.26)
project(jaxops VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

set(JAXOPS_CUDA AUTO CACHE STRING "CUDA kernels: ON, OFF, or AUTO to build them if nvcc is found")
option(JAXOPS_WERROR "Treat compiler warnings as errors" OFF)
set(JAXOPS_SANITIZE "" CACHE STRING "Instrument the CPU kernels: address or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${JAXOPS_WERROR})

find_program(CCACHE_PROGRAM ccache)
foreach(language CXX CUDA)
  if(CCACHE_PROGRAM AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  endif()
endforeach()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
include(cmake/Jaxlib.cmake)
include(cmake/Cuda.cmake)
include(cmake/Sanitizers.cmake)

file(GLOB_RECURSE native_files RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS
     cuda/*.h cuda/*.cc cuda/*.cu cuda/*.cuh)

# A source's path says how it is compiled. Drivers put an op's steps in order, and are compiled once
# for each platform.
function(find_sources variable pattern)
  set(found ${native_files})
  list(FILTER found INCLUDE REGEX "${pattern}")
  set(${variable} ${found} PARENT_SCOPE)
endfunction()
find_sources(cpu_sources "/cpu/.*cc$|_cpu.cc$|/common/.*cc$|/attention.cc$")
find_sources(drivers "/ops/.*cc$")
find_sources(gpu_sources "[.]cu$")
find_sources(hopper_sources "/hopper_[a-z_]*.cu$")
list(REMOVE_ITEM drivers ${cpu_sources})
list(REMOVE_ITEM gpu_sources ${hopper_sources})
# These may contract a multiplication and an addition into an FMA.
find_sources(fused_cpu_sources
             "/(matrix|attention/cpu/.*|(float32_sums|filter|few_rows|streaming|linear)_cpu).cc$")

set(version_source ${PROJECT_BINARY_DIR}/version-${PROJECT_VERSION}.cc)
add_custom_command(OUTPUT ${version_source} DEPENDS ${native_files} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=${version_source} -DVERSION=${PROJECT_VERSION}
            -DSOURCES=${PROJECT_SOURCE_DIR}/cuda -P ${PROJECT_SOURCE_DIR}/cmake/Version.cmake)

nanobind_add_module(_jaxops_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
                    cuda/ffi/module.cc ${version_source} ${drivers} ${cpu_sources})
target_include_directories(_jaxops_core PRIVATE cuda)
target_include_directories(_jaxops_core SYSTEM PRIVATE ${JAXLIB_INCLUDE_DIR})
target_compile_definitions(_jaxops_core PRIVATE
    JAXOPS_VERSION="${PROJECT_VERSION}" JAXOPS_JAXLIB_VERSION="${JAXLIB_VERSION}")
# Without contraction, a sum has the same bits under every instruction set.
target_compile_options(_jaxops_core PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
# A metric or dtype that a switch does not handle must fail every build, not only those of CI.
target_compile_options(_jaxops_core PRIVATE -Werror=switch)
set_source_files_properties(${fused_cpu_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(JAXOPS_SANITIZE)
  jaxops_sanitize(_jaxops_core)
endif()
if(JAXOPS_HAS_CUDA)
  jaxops_add_gpu_code(_jaxops_core SOURCES ${gpu_sources} DRIVERS ${drivers} HOPPER ${hopper_sources})
endif()

install(TARGETS _jaxops_core LIBRARY DESTINATION .)
# Kernels that are compiled at run time include these.
install(DIRECTORY cuda/common cuda/ops cuda/fuse cuda/jit DESTINATION _jaxops_include
        FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh")
