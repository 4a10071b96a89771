#include "generator/render.h"

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdlib.h>
#include <string.h>

#include "generator/templates.h"
#include "generator/tuning.h"

typedef struct {
  const ft_templates *templates;
  const ft_tuning *tuning;
  const ft_key *key;
  const char *function, *overrides;
} request;

static const ft_template *require_template(lua_State *lua, const char *name) {
  const request *call = *(const request **)lua_getextraspace(lua);
  const ft_template *file = ft_find_template(call->templates, name);
  if (!file) luaL_error(lua, "there is no template %s", name);
  return file;
}

static int read_template(lua_State *lua) {
  const ft_template *file = require_template(lua, luaL_checkstring(lua, 1));
  lua_pushlstring(lua, file->text, file->size);
  return 1;
}

// The paths that begin with a folder's, in no particular order.
static int list_templates(lua_State *lua) {
  const ft_templates *templates = (*(const request **)lua_getextraspace(lua))->templates;
  size_t length = 0;
  const char *folder = luaL_checklstring(lua, 1, &length);
  lua_newtable(lua);
  for (size_t i = 0; i < templates->count; i++) {
    if (strncmp(templates->files[i].name, folder, length) != 0) continue;
    lua_pushstring(lua, templates->files[i].name);
    lua_seti(lua, -2, luaL_len(lua, -2) + 1);
  }
  return 1;
}

static void set_text(lua_State *lua, const char *field, const char *text) {
  lua_pushstring(lua, text);
  lua_setfield(lua, -2, field);
}

// The nodes of the key's mask_mod or score_mod. They hold only numbers and our own words, and no text of the user's.
static int read_mod(lua_State *lua) {
  const ft_key *key = (*(const request **)lua_getextraspace(lua))->key;
  const ft_mod_kind kind = strcmp(luaL_checkstring(lua, 1), ft_mod_names[FT_MASK_MOD]) ? FT_SCORE_MOD : FT_MASK_MOD;
  const ft_mod *mod = ft_find_mod(key->mods[kind], kind);
  lua_newtable(lua);
  for (int i = 0; mod && i < mod->count; i++) {
    const ft_node *node = &mod->nodes[i];
    lua_newtable(lua);
    set_text(lua, "operation", ft_operations[node->operation].name);
    set_text(lua, "type", ft_type_names[node->type]);
    if (node->operation == FT_READ) set_text(lua, "element", ft_element_names[mod->tables[node->value].element]);
    if (node->operation == FT_VARIABLE) lua_pushstring(lua, ft_variable_names[node->value]);
    else if (node->operation == FT_LITERAL && node->type == FT_FLOAT) lua_pushnumber(lua, ft_float_of(node));
    else lua_pushinteger(lua, node->value);
    lua_setfield(lua, -2, "value");
    for (int j = 0; j < node->arity; j++) lua_pushinteger(lua, node->operands[j] + 1), lua_seti(lua, -2, j + 1);
    lua_seti(lua, -2, i + 1);
  }
  if (mod && ft_last_product(mod).number)
    lua_pushinteger(lua, ft_last_product(mod).x - mod->nodes + 1), lua_setfield(lua, -2, "unscaled");
  return 1;
}

// Stands in for `require`, which would search the file system.
static int require_module(lua_State *lua) {
  static const char BYTE_ORDER_MARK[3] = "\xef\xbb\xbf";
  const char *module = luaL_checkstring(lua, 1);
  if (lua_getfield(lua, lua_upvalueindex(1), module) != LUA_TNIL) return 1;
  const char *label = lua_pushfstring(lua, "@%s.lua", luaL_gsub(lua, module, ".", "/"));
  const ft_template *file = require_template(lua, label + 1);
  const size_t skip = strncmp(file->text, BYTE_ORDER_MARK, sizeof BYTE_ORDER_MARK) ? 0 : sizeof BYTE_ORDER_MARK;
  if (luaL_loadbufferx(lua, file->text + skip, file->size - skip, label, "t") != LUA_OK) return lua_error(lua);
  lua_call(lua, 0, 1);
  lua_pushvalue(lua, -1);
  lua_setfield(lua, lua_upvalueindex(1), module);
  return 1;
}

static int refuse_global(lua_State *lua) { return luaL_error(lua, "'%s' is not declared", lua_tostring(lua, 2)); }

static void open_sandbox(lua_State *lua) {
  static const luaL_Reg LIBRARIES[] = {{LUA_GNAME, luaopen_base},
                                       {LUA_STRLIBNAME, luaopen_string},
                                       {LUA_TABLIBNAME, luaopen_table},
                                       {LUA_MATHLIBNAME, luaopen_math}};
  static const char *const REMOVED[] = {"dofile", "loadfile", "print"};
  static const luaL_Reg STRICT[] = {{"__index", refuse_global}, {"__newindex", refuse_global}, {NULL, NULL}};
  for (size_t i = 0; i < FT_COUNT(LIBRARIES); i++) luaL_requiref(lua, LIBRARIES[i].name, LIBRARIES[i].func, 1);
  for (size_t i = 0; i < FT_COUNT(REMOVED); i++) {
    lua_pushnil(lua);
    lua_setglobal(lua, REMOVED[i]);
  }
  lua_register(lua, "read_template", read_template);
  lua_register(lua, "list_templates", list_templates);
  lua_register(lua, "read_mod", read_mod);
  lua_newtable(lua);
  lua_pushcclosure(lua, require_module, 1);
  lua_setglobal(lua, "require");
  lua_pushglobaltable(lua);
  luaL_newlib(lua, STRICT);
  lua_setmetatable(lua, -2);
}

static void push_tuned_rows(lua_State *lua, const request *call, ft_kinship kinship) {
  lua_newtable(lua);
  for (size_t which = 0; which < FT_COUNT(call->tuning->tables); which++) {
    const ft_tuning_table *table = &call->tuning->tables[which];
    for (size_t i = 0; i < table->rows.count; i++) {
      const ft_request *row = &table->rows.at[i];
      if (ft_kinship_of(row, call->key) != kinship) continue;
      lua_newtable(lua);
      set_text(lua, "key", ft_format_key(&row->key).text);
      set_text(lua, "fields", row->overrides.text);
      lua_pushfstring(lua, "%s, line %d", table->name, row->line);
      lua_setfield(lua, -2, "origin");
      lua_seti(lua, -2, luaL_len(lua, -2) + 1);
    }
  }
}

// Returns the rendering's four strings, or four nils, and then the reason for a refusal.
static int run_request(lua_State *lua) {
  static const char *const FIELDS[] = {"text", "schedule", "record", "target"};
  const request *call = *(const request **)lua_getextraspace(lua);
  open_sandbox(lua);
  lua_settop(lua, 0);
  lua_getglobal(lua, "require");
  lua_pushliteral(lua, "init");
  lua_call(lua, 1, 1);
  lua_getfield(lua, 1, call->function);
  lua_pushstring(lua, ft_format_key(call->key).text);
  lua_pushstring(lua, call->overrides);
  push_tuned_rows(lua, call, FT_SAME_KEY);
  push_tuned_rows(lua, call, FT_PLAINER_KEY);
  lua_setfield(lua, -2, "plainer");
  lua_call(lua, 3, 2);
  for (size_t i = 0; i < FT_COUNT(FIELDS); i++) {
    if (lua_isnil(lua, 2)) lua_pushnil(lua);
    else lua_getfield(lua, 2, FIELDS[i]);
  }
  lua_pushvalue(lua, 3);
  return (int)FT_COUNT(FIELDS) + 1;
}

static const char *string_at(lua_State *lua, int index) {
  return lua_type(lua, index) == LUA_TSTRING ? lua_tostring(lua, index) : "";
}

static bool collect(lua_State *lua, ft_rendering *result, ft_error *error) {
  lua_pushcfunction(lua, run_request);
  if (lua_pcall(lua, 0, LUA_MULTRET, 0) != LUA_OK)
    return FT_FAIL(error, FT_COMPILE, "template error: %s", string_at(lua, -1));
  if (lua_isnil(lua, 1)) return FT_FAIL(error, FT_UNSUPPORTED, "%s", string_at(lua, -1));
  *result = (ft_rendering){strdup(string_at(lua, 1)), strdup(string_at(lua, 2)), strdup(string_at(lua, 3)),
                           strdup(string_at(lua, 4))};
  if (result->text && result->schedule && result->record && result->target) return true;
  ft_free_rendering(result);
  return FT_OUT_OF_MEMORY(error);
}

static bool check_mods_are_known(const ft_key *key, ft_error *error) {
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++)
    if (ft_is_set(key->mods[kind]) && !ft_find_mod(key->mods[kind], kind))
      return FT_FAIL(error, FT_INVALID, "%s=%s has no text: keep the line that defines it in the list",
                     ft_mod_names[kind], ft_format_digest(key->mods[kind]).text);
  return true;
}

bool ft_render(const char *function, const ft_key *key, const char *overrides, ft_rendering *result, ft_error *error) {
  *result = (ft_rendering){0};
  const request call = {ft_get_templates(error), ft_get_tuning(error), key, function, overrides};
  if (!call.templates || !call.tuning || !ft_check_key(key, error) || !check_mods_are_known(key, error)) return false;
  lua_State *lua = luaL_newstate();
  if (!lua) return FT_OUT_OF_MEMORY(error);
  *(const request **)lua_getextraspace(lua) = &call;
  const bool ok = collect(lua, result, error);
  lua_close(lua);
  return ok;
}

bool ft_check_plan(const ft_key *key, const char *overrides, ft_error *error) {
  ft_rendering plan;
  if (!ft_render(FT_RENDER_PLAN, key, overrides, &plan, error)) return false;
  ft_free_rendering(&plan);
  return true;
}

void ft_free_rendering(ft_rendering *rendering) {
  free(rendering->text);
  free(rendering->schedule);
  free(rendering->record);
  free(rendering->target);
  *rendering = (ft_rendering){0};
}
