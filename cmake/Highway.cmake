# Highway's headers, as the target octavo_highway. Nothing links against libhwy.
include(${CMAKE_CURRENT_LIST_DIR}/Sources.cmake)

find_path(OCTAVO_HIGHWAY_DIR hwy/highway.h DOC "The folder that holds hwy/highway.h")
if(NOT OCTAVO_HIGHWAY_DIR)
  octavo_get_source(Highway OCTAVO_HIGHWAY_DIR
    MARKER hwy/highway.h
    DEB libhwy-dev DEB_FOLDER usr/include
    URL https://github.com/google/highway COMMIT ac0d5d297b13ab1b89f48484fc7911082d76a93f  # 1.3.0
    ADVICE "Install libhwy-dev or highway-devel (1.0.3 or later), or set OCTAVO_HIGHWAY_DIR.")
endif()


add_library(octavo_highway INTERFACE)
target_include_directories(octavo_highway SYSTEM INTERFACE ${OCTAVO_HIGHWAY_DIR})
# simd/dispatch.h chooses among the baseline, AVX2 and AVX-512 alone.
target_compile_definitions(octavo_highway INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_EMU128|HWY_SCALAR))>")
