# Adds the cuda/ folders where there is a CUDA toolkit, and their stand-ins where there is none. Kernels are embedded
# as fat binaries and the driver is loaded at run time, so the library links against nothing of CUDA's.
if(TENSORFERRY_CUDA)
  find_program(TENSORFERRY_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT TENSORFERRY_CUDA OR NOT TENSORFERRY_NVCC)
  message(STATUS "TensorFerry: building without GPU support (nvcc was not found, or TENSORFERRY_CUDA is off)")
  target_sources(tensorferry_objects PRIVATE src/platform/gpu_absent.cpp src/moe/gpu_absent.cpp)
  return()
endif()

get_filename_component(nvcc_folder ${TENSORFERRY_NVCC} DIRECTORY)
find_path(TENSORFERRY_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include /usr/local/cuda/include REQUIRED)

set(TENSORFERRY_CUDA_ARCHITECTURES "80;89;90;100;120" CACHE STRING "The GPUs to compile for; others use the PTX")
execute_process(COMMAND ${TENSORFERRY_NVCC} --list-gpu-code OUTPUT_VARIABLE known_architectures)
set(nvcc_targets -gencode=arch=compute_80,code=compute_80)
foreach(architecture ${TENSORFERRY_CUDA_ARCHITECTURES})
  if(known_architectures MATCHES "sm_${architecture}\n")
    list(APPEND nvcc_targets -gencode=arch=compute_${architecture},code=sm_${architecture})
    list(APPEND built_architectures sm_${architecture})
  endif()
endforeach()
if("sm_90" IN_LIST built_architectures)
  list(APPEND nvcc_targets -gencode=arch=compute_90,code=compute_90)  # Newer GPUs then convert FP8 in hardware.
endif()
message(STATUS "TensorFerry: building with GPU support (${built_architectures} and PTX)")

# A kernel's file NAME.cu becomes the array tensorferry_NAME_image.
function(embed_kernel target kernel)
  get_filename_component(name ${kernel} NAME_WE)
  set(fatbin ${PROJECT_BINARY_DIR}/kernels/${name}.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${TENSORFERRY_NVCC} -fatbin --threads 0 -std=c++17 --expt-relaxed-constexpr ${nvcc_targets}
            -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include -MD -MF ${fatbin}.d ${kernel} -o ${fatbin}
    DEPENDS ${kernel}
    DEPFILE ${fatbin}.d
    VERBATIM)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/kernel_image.cpp.in ${fatbin}.cpp @ONLY)
  # A unity file would not depend on the fat binary, and so would keep the old kernel after a change.
  set_source_files_properties(${fatbin}.cpp PROPERTIES OBJECT_DEPENDS ${fatbin} SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${fatbin} ${fatbin}.cpp)
endfunction()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/*.cu)
foreach(kernel ${kernels})
  embed_kernel(tensorferry_objects ${kernel})
endforeach()

file(GLOB cuda_sources CONFIGURE_DEPENDS src/platform/cuda/*.cpp src/moe/cuda/*.cpp)
target_sources(tensorferry_objects PRIVATE ${cuda_sources})
target_include_directories(tensorferry_objects SYSTEM PRIVATE ${TENSORFERRY_CUDA_INCLUDE})
set(TENSORFERRY_HAS_CUDA ON)
