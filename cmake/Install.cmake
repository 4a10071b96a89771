if(SKBUILD)
  # A wheel holds the library, the program and the libraries that they need, side by side in the package.
  set_target_properties(flasht flasht_program PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS flasht flasht_program DESTINATION flasht)
  install(FILES runtime/flasht.h DESTINATION flasht)
  foreach(library IN ITEMS ${LUA_LIBRARY} ${ZSTD_LIBRARY})
    file(REAL_PATH ${library} file)
    execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${file} OUTPUT_VARIABLE headers ERROR_QUIET)
    if(headers MATCHES "SONAME +([^\n]+)")
      install(FILES ${file} DESTINATION flasht RENAME ${CMAKE_MATCH_1})
    endif()
  endforeach()
  foreach(package liblua5.4-0 libzstd1 libxxhash0)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION flasht/licenses RENAME ${package}.txt OPTIONAL)
  endforeach()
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
