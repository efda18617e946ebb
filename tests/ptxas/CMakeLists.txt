# The library's kernels neither spill nor serialise wgmma, and the check notices a kernel that does.
function(add_report_test name target)
  add_test(NAME ptxas.${name} COMMAND_EXPAND_LISTS
    COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check_reports.sh $<TARGET_OBJECTS:${target}>)
endfunction()

function(add_refusal_test kernel complaint)
  add_library(${kernel} OBJECT)
  octavo_add_cuda_sources(${kernel} ${CMAKE_CURRENT_SOURCE_DIR}/sm90/${kernel}.cu)
  add_report_test(refuses_${kernel} ${kernel})
  set_tests_properties(ptxas.refuses_${kernel} PROPERTIES
    PASS_REGULAR_EXPRESSION "${complaint}.*refused")
endfunction()

add_report_test(library_is_clean octavo)
add_refusal_test(spilling_on_purpose "Registers are spilled")
add_refusal_test(serialised_on_purpose "Potential Performance Loss")

# One portable kernel of each kind must compile for the architectures that only a release builds.
list(REMOVE_ITEM OCTAVO_RELEASE_ARCHS ${octavo_archs} 90a)
if(OCTAVO_RELEASE_ARCHS)
  set(octavo_archs ${OCTAVO_RELEASE_ARCHS})
  add_library(other_gpus OBJECT)
  target_include_directories(other_gpus PRIVATE $<TARGET_PROPERTY:octavo,INCLUDE_DIRECTORIES>)
  target_compile_definitions(other_gpus PRIVATE OCTAVO_WITH_CUDA=1)
  octavo_add_cuda_sources(other_gpus ${CMAKE_CURRENT_SOURCE_DIR}/portable_attention.cu
    ${PROJECT_SOURCE_DIR}/src/mla/cuda/portable.cu ${PROJECT_SOURCE_DIR}/src/gemm/cuda/multiply.cu)
  add_report_test(other_gpus_are_clean other_gpus)
endif()
