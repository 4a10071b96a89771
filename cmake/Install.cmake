if(SKBUILD)
  # A wheel holds the library and the program, side by side in the package.
  install(TARGETS flasht flasht_program DESTINATION flasht)
  install(FILES runtime/flasht.h DESTINATION flasht)
  if(FLASHT_BUNDLE)
    install(FILES ${lua_SOURCE_DIR}/doc/readme.html DESTINATION flasht/licenses RENAME lua.html)
    install(FILES ${xxhash_SOURCE_DIR}/LICENSE DESTINATION flasht/licenses RENAME xxhash.txt)
    install(FILES ${zstd_SOURCE_DIR}/LICENSE DESTINATION flasht/licenses RENAME zstd.txt)
  endif()
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/flasht)

# No release breaks an earlier one's callers, so the soname never changes.
set_target_properties(flasht PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
install(TARGETS flasht EXPORT flasht)
install(TARGETS flasht_program)
install(FILES runtime/flasht.h TYPE INCLUDE)
install(EXPORT flasht NAMESPACE flasht:: FILE flashtConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(flashtConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/flashtConfigVersion.cmake DESTINATION ${package_dir})

# Relative to the file itself, so that `cmake --install --prefix` works.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/flasht.pc.in flasht.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/flasht.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
