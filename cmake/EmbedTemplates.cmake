# Writes OUTPUT, a C file that holds FILES under their names relative to ROOT.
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
  "const ft_template ft_embedded_templates[] = {\n${rows}};\n"
  "const size_t ft_embedded_template_count = ${index};\n")
