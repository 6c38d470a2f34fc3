cmake_minimum_required(VERSION 3.26)
project(promea LANGUAGES CXX)

set(PROMEA_CUDA_UNAVAILABLE_REASON "" CACHE STRING "If set, omit the CUDA kernel; promea doctor prints this reason")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# No -ffast-math: of these options, only -ffp-contract changes results.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=fast;-fno-math-errno;-fno-trapping-math;-Wno-psabi>")
if(OpenMP_CXX_FOUND)
    link_libraries(OpenMP::OpenMP_CXX)
else()
    message(WARNING "This compiler has no OpenMP, so promea's CPU kernels will use one thread.")
endif()

nanobind_add_module(_C NOMINSIZE
    csrc/bindings.cpp csrc/augment/kernels.cpp csrc/backbone/bindings.cpp
    csrc/core/plan.cpp csrc/cpu/dispatch.cpp csrc/cpu/tables.cpp)

function(add_cpu_kernel instruction_set source)
    add_library(${instruction_set} OBJECT ${source})
    target_compile_definitions(${instruction_set} PRIVATE PROMEA_ISA=${instruction_set})
    target_compile_options(${instruction_set} PRIVATE ${ARGN})
    target_link_libraries(_C PRIVATE ${instruction_set})
endfunction()

add_cpu_kernel(portable csrc/cpu/kernel.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_cpu_kernel(avx2 "csrc/cpu/kernel.cpp;csrc/backbone/kernels.cpp" -mavx2 -mfma)
    set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
    add_cpu_kernel(avx512 csrc/cpu/kernel.cpp ${avx512_flags})
    add_cpu_kernel(vnni csrc/backbone/kernels.cpp ${avx512_flags} -mavx512vnni -mavx512bf16)
    target_compile_definitions(_C PRIVATE PROMEA_X86)
endif()

if(NOT PROMEA_CUDA_UNAVAILABLE_REASON)
    enable_language(CUDA)
    include(csrc/cuda/architectures.cmake)
    set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES "${architectures}")
    target_sources(_C PRIVATE csrc/cuda/geometry.cpp csrc/cuda/launch.cu)
    target_compile_definitions(_C PRIVATE PROMEA_WITH_CUDA)
    target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
endif()
set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_DEFINITIONS "PROMEA_CUDA_UNAVAILABLE_REASON=\"${PROMEA_CUDA_UNAVAILABLE_REASON}\"")
