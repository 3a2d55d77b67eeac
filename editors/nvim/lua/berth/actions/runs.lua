local Call = require("berth.call")
local ask = require("berth.ask")
local async = require("berth.async")
local output = require("berth.output")

local M = {}

---@async
---@param project berth.Project
---@return string
function M.choose_agent(project)
  local known = project:request("agent/list")
  return known.default or ask.select("Which agent?", known.agents)
end

---@async
---@param call berth.Call
---@return berth.Sandbox? nil for a new one
local function choose_sandbox(call)
  if call.args[1] or call.target.sandbox then
    return call.project:find(call.args[1] or call.target.sandbox.id)
  end
  local choices = { { "A new sandbox" } }
  for _, sandbox in ipairs(call.project:list()) do
    table.insert(choices, { Call.describe(sandbox), sandbox })
  end
  return #choices > 1 and ask.choose("Where does the agent work?", choices) or nil
end

---@return any[] what changes when the user turns to something else
local function occupation()
  return { vim.api.nvim_get_current_win(), vim.api.nvim_get_current_buf(), vim.bo.modifiable and vim.b.changedtick }
end

---Asks for all else before it makes a sandbox, so that backing out leaves none.
---@async
---@param call berth.Call
---@param task async fun(): table
local function start(call, task)
  local before = occupation()
  local project, sandbox = call.project, choose_sandbox(call)
  local params = task()
  params.agent = M.choose_agent(project)
  params.sandbox = sandbox and sandbox.id or call.args[1] or require("berth.actions.lifecycle").new(project, {}).id
  local run = project:perform("starting " .. params.agent, "run/start", params)
  -- That may have taken minutes, and keys that are meant for a file would be commands in the output.
  output.open(project, run, vim.fn.mode() ~= "n" or not vim.deep_equal(occupation(), before))
end

---@async
---@param call berth.Call
function M.run(call)
  start(call, function()
    local typed = (call.raw or ""):match("^%S+%s+(.*%S)")
    local prompt = table.concat(vim.list_extend({ typed }, { call.selection }), "\n\n")
    if prompt == "" then
      prompt = ask.input("Task: ")
    end
    -- A label has at most 200 bytes, and a character at most four.
    local label = vim.fn.strcharpart(vim.trim(prompt):match("^[^\n]*"), 0, 48)
    return prompt ~= "" and { prompt = prompt, label = label } or async.fail("there is no task", "cancelled")
  end)
end

---@async
---@param call berth.Call
function M.runfile(call)
  start(call, function()
    local file, args = call.args[2], vim.list_slice(call.args, 3)
    if not file then
      file = ask.input(
        "Prompt file: ",
        { default = vim.fn.fnamemodify(call.project.dir .. "/.berth/prompt.md", ":."), completion = "file" }
      )
    end
    file = vim.fn.fnamemodify(file, ":p")
    local seen = { SOURCE_BRANCH = true, TARGET_BRANCH = true }
    for _, setting in ipairs(call.project:request("config/show").settings) do
      seen[setting.key == "args" and setting.value:match("^[^=]*") or ""] = true
    end
    for _, arg in ipairs(args) do
      seen[arg:match("^[^=]*")] = true
    end
    local text = vim.fn.filereadable(file) == 1 and table.concat(vim.fn.readfile(file), "\n") or ""
    for escape, key in text:gmatch("(\\?){{%s*([%w_]+)%s*}}") do
      if escape == "" and not seen[key] then
        seen[key], args[#args + 1] = true, key .. "=" .. ask.input(key .. ": ")
      end
    end
    return { promptFile = file, args = args, label = vim.fn.strcharpart(vim.fs.basename(file), 0, 48) }
  end)
end

---@param run berth.Run
---@return string
local function describe(run)
  return ("%s in %s  %s  %s"):format(
    run.agent,
    run.sandbox,
    run.status,
    run.label or run.title ~= "" and run.title or run.id
  )
end

---@async
---@param call berth.Call
---@return berth.Run[] those that the call may mean, newest first
local function candidates(call)
  local ref = call.args[1]
  if call.target.run or ref and not call.project:find(ref) then
    return { call.target.run or call.project:request("run/get", { run = ref }) }
  end
  return call.project:runs_of(ref and call.project:find(ref) or call.target.sandbox)
end

---@async
---@param call berth.Call
function M.log(call)
  local runs = candidates(call)
  if #runs == 0 then
    async.fail("no agent has run here; :Berth run starts one")
  end
  output.open(call.project, #runs == 1 and runs[1] or ask.select("Which run?", runs, describe))
end

---@async
---@param call berth.Call
function M.cancel(call)
  local project, target, choices = call.project, call.target, {}
  for _, task in vim.spairs(target.task and { target.task } or not (call.args[1] or target.run) and project.tasks or {}) do
    table.insert(choices, { task.title, task.cancel or function() end })
  end
  for _, run in ipairs(target.task and {} or vim.tbl_filter(project.is_active, candidates(call))) do
    table.insert(choices, {
      describe(run),
      function()
        project:request("run/cancel", { run = run.id })
      end,
    })
  end
  if #choices == 0 then
    async.fail("nothing is under way")
  end
  (#choices == 1 and choices[1][2] or ask.choose("Cancel which?", choices))()
end

return M
