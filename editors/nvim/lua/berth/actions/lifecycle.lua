local Call = require("berth.call")
local ask = require("berth.ask")
local async = require("berth.async")
local messages = require("berth.messages")

local M = {}

local checkouts = {
  { "worktree", "its own branch and directory on your disk; commits come back by themselves" },
  { "shared", "your own directory; you see each edit at once, and it can change any file" },
  { "clone", "its own copy inside; nothing is written on your disk until you merge" },
  { "mountless", "nothing of your disk is attached; it clones a repository that you name" },
}

M.options = { "backend=", "image=", "branch=", "base=", "repo=" }
for _, checkout in ipairs(checkouts) do
  table.insert(M.options, "checkout=" .. checkout[1])
end

---Offers the config's checkout first.
---@async
---@param project berth.Project
---@return table
local function ask_for_options(project)
  local configured, choices = {}, {}
  for _, setting in ipairs(project:request("config/show").settings) do
    configured[setting.key] = setting.value
  end
  for _, checkout in ipairs(checkouts) do
    table.insert(
      choices,
      checkout[1] == configured.checkout and 1 or #choices + 1,
      { ("%-10s %s"):format(unpack(checkout)), checkout[1] }
    )
  end
  local params = { checkout = ask.choose("Where does the sandbox keep the code?", choices) }
  if params.checkout == "mountless" and not configured.repos then
    local repo = ask.input("Repository to clone (empty for none): ", { default = project.dir })
    params.repos = repo ~= "" and { repo } or nil
  end
  params.name = ask.input("Name (empty for any): ")
  return params
end

---@async
---@param project berth.Project
---@param args string[] a name and KEY=VALUE; with none, the user is asked
---@return berth.Sandbox
function M.new(project, args)
  local params = #args == 0 and ask_for_options(project) or {}
  for _, arg in ipairs(args) do
    local key, value = arg:match("^(%w+)=(.*)$")
    if key == "repo" then
      params.repos = vim.list_extend(params.repos or {}, { value })
    elseif not key and params.name then
      async.fail(("%q is not an option; write KEY=VALUE"):format(arg))
    else
      params[key or "name"] = value or arg
    end
  end
  return project:perform("creating", "sandbox/create", params)
end

---@async
---@param call berth.Call
function M.create(call)
  local sandbox = M.new(call.project, call.args)
  messages.tell(("%s is ready (:Berth run %s)"):format(sandbox.name, sandbox.name))
end

---@async
---@param call berth.Call
function M.start(call)
  messages.tell(call.project:perform("starting", "sandbox/start", { sandbox = call:sandbox().id }).name .. " runs")
end

---@async
---@param call berth.Call
---@param sandbox berth.Sandbox
---@param verb string
function M.confirm_if_busy(call, sandbox, verb)
  local run = vim.iter(call.project:runs_of(sandbox)):find(call.project.is_active)
  if run then
    ask.confirm(("%s is at work in %s."):format(run.agent, sandbox.name), "Cancel the run and " .. verb)
  end
end

---@async
---@param call berth.Call
function M.stop(call)
  local sandbox = call:sandbox()
  M.confirm_if_busy(call, sandbox, "stop")
  messages.tell(call.project:perform("stopping", "sandbox/stop", { sandbox = sandbox.id }).name .. " is stopped")
end

---@async
---@param call berth.Call
function M.recreate(call)
  local sandbox = call:sandbox()
  local lost = call.project:request("sandbox/recreate", { sandbox = sandbox.id, dryRun = true }).lost
  if lost then
    ask.confirm(("%s would lose %s."):format(sandbox.name, table.concat(lost, ", and ")), "Recreate it")
  end
  messages.tell(
    call.project:perform("recreating", "sandbox/recreate", { sandbox = sandbox.id }).name .. " is recreated"
  )
end

---@param project berth.Project
---@param name string
---@param result berth.RemoveResult
function M.tell_of_removal(project, name, result)
  local parts = { name .. " is removed", result.keptBranch and "the branch " .. result.keptBranch .. " is kept" }
  for _, work in ipairs(result.lacks or {}) do
    table.insert(parts, "only its kept files have " .. work)
  end
  require("berth.notices").add(project, table.concat(parts, "; "), vim.log.levels.INFO, { "restore", name })
end

---@async
---@param call berth.Call
function M.remove(call)
  local sandbox = call:sandbox()
  M.confirm_if_busy(call, sandbox, "remove")
  M.tell_of_removal(
    call.project,
    sandbox.name,
    call.project:perform("removing", "sandbox/remove", { sandbox = sandbox.id })
  )
end

---@async
---@param call berth.Call
function M.restore(call)
  local ref = call.args[1]
  if not ref then
    local removed = call.project:request("sandbox/list", { removed = true }).sandboxes
    table.sort(removed, function(a, b)
      return a.removedAt > b.removedAt
    end)
    ref = #removed > 0 and ask.select("Restore which?", removed, Call.describe).id
      or async.fail("no sandbox has been removed")
  end
  local ok, result = pcall(call.project.perform, call.project, "restoring", "sandbox/restore", { sandbox = ref })
  if not ok and result.kind == "alreadyExists" then
    result = call.project:perform(
      "restoring",
      "sandbox/restore",
      { sandbox = ref, name = ask.input("That name is taken. Restore as: ") }
    )
  elseif not ok then
    error(result, 0)
  end
  messages.tell(result.name .. " is back")
end

return M
