# Writes OUTPUT, a C file that holds FILES under their names relative to ROOT, as the array NAME.
set(arrays "")
set(rows "")
set(index 0)
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${ROOT} ${path})
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char file${index}[] = {${bytes}0};\n")
  string(APPEND rows "  {\"${name}\", (const char *)file${index}, sizeof file${index} - 1},\n")
  math(EXPR index "${index} + 1")
endforeach()
file(WRITE ${OUTPUT} "#include \"generator/templates.h\"\n${arrays}"
  "const ft_template ${NAME}[] = {\n${rows}};\n"
  "const size_t ${NAME}_count = ${index};\n")
