# Unless CUDAARCHS is set: a cubin for each architecture that this nvcc supports, and PTX for later ones.
if(DEFINED ENV{CUDAARCHS})
    set(architectures $ENV{CUDAARCHS})
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 80-real 86-real 89-real 90 100-real 120)
else()
    set(architectures 80-real 86-real 89-real 90)
endif()
