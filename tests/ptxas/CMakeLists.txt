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
