# Makes find_package(ucx) give rucx, wherever its prefix is.
get_filename_component(UCX_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(UCX_INCLUDE_DIRS "${UCX_PREFIX}/include")
set(UCX_LIBRARIES ucx::ucp ucx::ucs)

foreach(ucx_part ucp ucs uct)
  if(NOT TARGET ucx::${ucx_part})
    add_library(ucx::${ucx_part} SHARED IMPORTED)
    set_target_properties(ucx::${ucx_part} PROPERTIES
      IMPORTED_LOCATION "${UCX_PREFIX}/lib/lib${ucx_part}.so.0"
      IMPORTED_SONAME "lib${ucx_part}.so.0"
      INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}")
    # Every symbol is in libucp.
    if(NOT ucx_part STREQUAL "ucp")
      set_property(TARGET ucx::${ucx_part} PROPERTY INTERFACE_LINK_LIBRARIES ucx::ucp)
    endif()
  endif()
endforeach()
