std = "lua54"
max_line_length = 120
read_globals = { "read_template", "list_templates", "read_mod" } -- from the C host
