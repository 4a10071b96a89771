-- Runs each function that the named files return, as a test.
dofile(arg[0]:gsub("run.lua$", "setup.lua"))

local passed, failed = 0, 0
for _, path in ipairs(arg) do
  for name, test in pairs(dofile(path)) do
    local ok, problem = pcall(test)
    print(ok and "ok" or "FAILED", name, ok and "" or type(problem) == "table" and problem.reason or problem)
    passed, failed = passed + (ok and 1 or 0), failed + (ok and 0 or 1)
  end
end
print(("%d passed, %d failed"):format(passed, failed))
os.exit(failed == 0 and passed > 0)
