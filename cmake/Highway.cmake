# Highway's headers, as the target octavo_highway. Nothing links against libhwy.
find_path(OCTAVO_HIGHWAY_DIR hwy/highway.h REQUIRED)

add_library(octavo_highway INTERFACE)
target_include_directories(octavo_highway SYSTEM INTERFACE ${OCTAVO_HIGHWAY_DIR})
# simd/dispatch.h chooses among the baseline, AVX2 and AVX-512 alone.
target_compile_definitions(octavo_highway INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_EMU128|HWY_SCALAR))>")
