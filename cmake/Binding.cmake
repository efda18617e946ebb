# liboctavo_ffi.so, which Python loads through apache-tvm-ffi.
set(OCTAVO_TVM_FFI_DIR "" CACHE PATH "The tvm_ffi package to build against; default: Python's")
set(tvm_ffi_dir ${OCTAVO_TVM_FFI_DIR})
if(NOT tvm_ffi_dir)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE tvm_ffi_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${tvm_ffi_dir}/include/tvm/ffi/c_api.h")
  message(FATAL_ERROR "The Python binding needs apache-tvm-ffi. Install it for "
    "${Python_EXECUTABLE}, set OCTAVO_TVM_FFI_DIR, or set OCTAVO_PYTHON=OFF.")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS src/binding/*.cc)
add_library(octavo_ffi MODULE ${binding_sources})
target_include_directories(octavo_ffi PRIVATE src)
target_include_directories(octavo_ffi SYSTEM PRIVATE ${tvm_ffi_dir}/include)
target_compile_definitions(octavo_ffi PRIVATE OCTAVO_WITH_CUDA=$<BOOL:${OCTAVO_WITH_CUDA}>)
target_compile_options(octavo_ffi PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# Python has loaded libtvm_ffi.so by the time it opens this library, so no run path is needed.
target_link_libraries(octavo_ffi PRIVATE octavo ${tvm_ffi_dir}/lib/libtvm_ffi.so)
target_link_options(octavo_ffi PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/binding/exports.map LINKER:--no-undefined)
set_target_properties(octavo_ffi PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD_STATE STREQUAL "wheel")
  install(TARGETS octavo_ffi LIBRARY DESTINATION octavo)
elseif(NOT OCTAVO_SANITIZE)
  # A plain or editable build makes the package in the source tree importable.
  set_target_properties(octavo_ffi PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/octavo)
endif()
