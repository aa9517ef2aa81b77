# Adds src/platform/cuda where there is a CUDA toolkit, and its stand-in where there is none. The kernel is embedded
# as a fat binary and the driver is loaded at run time, so the library links against nothing of CUDA's.
if(TENSORFERRY_CUDA)
  find_program(TENSORFERRY_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT TENSORFERRY_CUDA OR NOT TENSORFERRY_NVCC)
  message(STATUS "TensorFerry: building without GPU support (nvcc was not found, or TENSORFERRY_CUDA is off)")
  target_sources(tensorferry_objects PRIVATE src/platform/gpu_absent.cpp)
  return()
endif()

get_filename_component(nvcc_folder ${TENSORFERRY_NVCC} DIRECTORY)
find_path(TENSORFERRY_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include /usr/local/cuda/include REQUIRED)

execute_process(COMMAND ${TENSORFERRY_NVCC} --list-gpu-code OUTPUT_VARIABLE known_architectures)
set(targets -gencode=arch=compute_80,code=compute_80)
foreach(architecture 80 90 100)
  if(known_architectures MATCHES "sm_${architecture}\n")
    list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
    list(APPEND built_architectures sm_${architecture})
  endif()
endforeach()
message(STATUS "TensorFerry: building with GPU support (${built_architectures} and PTX)")

set(kernel ${PROJECT_SOURCE_DIR}/src/platform/cuda/copy_kernel.cu)
set(fatbin ${PROJECT_BINARY_DIR}/copy_kernel.fatbin)
add_custom_command(
  OUTPUT ${fatbin}
  COMMAND ${TENSORFERRY_NVCC} -fatbin -std=c++17 --expt-relaxed-constexpr ${targets} -I${PROJECT_SOURCE_DIR}/src
          ${kernel} -o ${fatbin}
  DEPENDS ${kernel} src/platform/copy_entry.h
  VERBATIM)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/platform/cuda/*.cpp)
target_sources(tensorferry_objects PRIVATE ${cuda_sources} ${fatbin})
target_include_directories(tensorferry_objects SYSTEM PRIVATE ${TENSORFERRY_CUDA_INCLUDE})
set_source_files_properties(src/platform/cuda/kernel_image.cpp PROPERTIES
  COMPILE_DEFINITIONS "TENSORFERRY_FATBIN=\"${fatbin}\"" OBJECT_DEPENDS ${fatbin})
set(TENSORFERRY_HAS_CUDA ON)
