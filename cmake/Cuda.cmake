# Finds nvcc and says how .cu files are compiled. Without nvcc the build is CPU-only.
set(default_archs "90a")
if(DEFINED ENV{OCTAVO_CUDA_ARCHS})
  set(default_archs "$ENV{OCTAVO_CUDA_ARCHS}")
endif()
set(OCTAVO_CUDA_ARCHS "${default_archs}" CACHE STRING
    "GPU architectures, such as 80,90a; 'none' for a CPU-only build")

set(OCTAVO_WITH_CUDA OFF)
if(NOT OCTAVO_CUDA_ARCHS STREQUAL "none")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(OCTAVO_WITH_CUDA ON)
  endif()
endif()
if(NOT OCTAVO_WITH_CUDA)
  message(STATUS "Octavo: CPU-only build")
  return()
endif()

string(REGEX REPLACE "[ ,]+" ";" octavo_archs "${OCTAVO_CUDA_ARCHS}")
list(TRANSFORM octavo_archs REPLACE "^90$" "90a")
list(JOIN octavo_archs "," OCTAVO_CUDA_ARCHS_TEXT)

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
# CMake before 3.25.2 does not know this flag of nvcc.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

# Files in a folder named sm90 are built for Hopper alone, the others for every architecture.
function(octavo_add_cuda_sources target)
  foreach(source ${ARGN})
    set(archs ${octavo_archs})
    if(source MATCHES "/sm90/[^/]*$")
      set(archs 90a)
    endif()
    list(TRANSFORM archs REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
    target_sources(${target} PRIVATE ${source})
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS
      ${archs} --expt-relaxed-constexpr -Xptxas=-warn-spills)
  endforeach()
endfunction()
