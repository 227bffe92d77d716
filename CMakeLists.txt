cmake_minimum_required(VERSION 3.18)
project(baton LANGUAGES CXX)

option(BATON_EMULATE_AVX512 "Test the AVX-512 variants, slowly, on a CPU that has only AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(SOURCES common_engine/kernels/cpu/csrc)
nanobind_add_module(_native NOMINSIZE ${SOURCES}/module.cpp ${SOURCES}/thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_variant name)
  add_library(${name} OBJECT ${SOURCES}/variant.cpp)
  target_compile_definitions(${name} PRIVATE BATON_VARIANT=${name})
  # Batch invariance needs every rounding to be written in the source, so the compiler must not fuse operations.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(BF16 -mavx512bf16 -mavx512vnni)
  if(BATON_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE BATON_EMULATE_AVX512)
    set(AVX512 ${AVX2} -DBATON_EMULATED -D__AVX512F__ -I${PROJECT_SOURCE_DIR}/tests/support/avx512_emulation -Wno-psabi -O1)
    set(BF16 -D__AVX512BF16__ -D__AVX512VNNI__)
  endif()
  target_compile_definitions(_native PRIVATE BATON_X86)
  add_variant(avx2 ${AVX2})
  add_variant(avx512 ${AVX512})
  add_variant(avx512_bf16 ${AVX512} ${BF16})
endif()

install(TARGETS _native LIBRARY DESTINATION common_engine/kernels/cpu)
