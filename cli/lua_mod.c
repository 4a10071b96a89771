// Runs a user's Lua file in a state of its own, which can neither load code nor reach files, and is soon stopped.
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdlib.h>
#include <string.h>

#include "cli/mods.h"
#include "generator/files.h"
#include "generator/kernel_list.h"
#include "generator/templates.h"

enum { MOST_FILE_BYTES = 1 << 20, MOST_MEMORY = 16 << 20, MOST_STEPS = 10000000 };

typedef struct {
  const ft_template *tracer;
  const char *path;
  ft_bytes file;
  ft_mod_kind kind;
  size_t memory;
} job;

static void *allocate(void *context, void *block, size_t old_size, size_t new_size) {
  job *work = context;
  const size_t others = work->memory - (block ? old_size : 0);
  if (new_size > MOST_MEMORY - others) return NULL;
  void *moved = new_size ? realloc(block, new_size) : (free(block), NULL);
  if (moved || !new_size) work->memory = others + new_size;
  return moved;
}

static void stop(lua_State *lua, lua_Debug *unused) {
  (void)unused;
  luaL_error(lua, "it has taken %d steps: a mod's function must end", MOST_STEPS);
}

static void load(lua_State *lua, const char *text, size_t size, const char *name) {
  const size_t skip = ft_starts_with_mark(text) ? FT_MARK_BYTES : 0;
  if (luaL_loadbufferx(lua, text + skip, size - skip, lua_pushfstring(lua, "@%s", name), "t") != LUA_OK) lua_error(lua);
  lua_remove(lua, -2);
}

static int trace(lua_State *lua) {
  const job *work = lua_touserdata(lua, 1);
  luaL_requiref(lua, LUA_GNAME, luaopen_base, 1);
  luaL_requiref(lua, LUA_MATHLIBNAME, luaopen_math, 1);
  luaL_requiref(lua, LUA_TABLIBNAME, luaopen_table, 1);
  load(lua, work->tracer->text, work->tracer->size, work->tracer->name);
  lua_call(lua, 0, 1);
  lua_newtable(lua);  // the file's globals, which the tracer fills
  load(lua, work->file.data, work->file.size, work->path);
  lua_pushvalue(lua, -2);
  lua_setupvalue(lua, -2, 1);
  lua_pushboolean(lua, work->kind == FT_SCORE_MOD);
  lua_sethook(lua, stop, LUA_MASKCOUNT, MOST_STEPS);
  lua_call(lua, 3, 1);
  return 1;
}

static bool run(job *work, char **text, ft_error *error) {
  lua_State *lua = lua_newstate(allocate, work);
  if (!lua) return FT_OUT_OF_MEMORY(error);
  lua_pushcfunction(lua, trace);
  lua_pushlightuserdata(lua, work);
  const bool ran = lua_pcall(lua, 1, 1, 0) == LUA_OK;
  const char *result = lua_type(lua, -1) == LUA_TSTRING ? lua_tostring(lua, -1) : "it raised an error";
  *text = ran ? strdup(result) : NULL;
  const bool ok = ran ? *text || FT_OUT_OF_MEMORY(error) : FT_FAIL(error, FT_INVALID, "%s", result);
  lua_close(lua);
  return ok;
}

bool trace_lua_mod(const char *path, ft_mod_kind kind, char **text, ft_error *error) {
  const ft_templates *templates = ft_get_templates(error);
  if (!templates) return false;
  job work = {ft_find_template(templates, "mods/tracer.lua"), path, {0}, kind, 0};
  if (!work.tracer) return FT_FAIL(error, FT_COMPILE, "there is no template mods/tracer.lua");
  const bool ok = ft_read_input(path, MOST_FILE_BYTES, &work.file, error) &&
                  (strlen(work.file.data) == work.file.size ||
                   FT_FAIL(error, FT_INVALID, "%s is not plain text: save it as UTF-8", path)) &&
                  run(&work, text, error);
  free(work.file.data);
  return ok;
}
