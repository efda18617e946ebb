# The targets GTest::gtest and GTest::gtest_main.
include(${CMAKE_CURRENT_LIST_DIR}/Sources.cmake)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  octavo_get_source(GoogleTest googletest_dir
    MARKER googletest/include/gtest/gtest.h
    DEB googletest DEB_FOLDER usr/src/googletest
    URL https://github.com/google/googletest COMMIT b514bdc898e2951020cbdca1304b75f5950d1f59  # 1.15.2
    ADVICE "Install libgtest-dev or gtest-devel.")
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${googletest_dir} _deps/googletest-build EXCLUDE_FROM_ALL SYSTEM)
endif()
include(GoogleTest)
