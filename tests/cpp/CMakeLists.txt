add_executable(octavo_tests attention_test.cc planner_test.cc)
target_include_directories(octavo_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(octavo_tests PRIVATE octavo GTest::gtest_main)
if(OCTAVO_WITH_CUDA)
  target_compile_definitions(octavo_tests PRIVATE OCTAVO_WITH_CUDA=1)
  octavo_add_cuda_sources(octavo_tests
    ${CMAKE_CURRENT_SOURCE_DIR}/ptx_test.cu ${CMAKE_CURRENT_SOURCE_DIR}/sm90/ptx_test.cu)
endif()
gtest_discover_tests(octavo_tests)
