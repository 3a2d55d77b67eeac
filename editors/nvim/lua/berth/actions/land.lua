-- Brings a sandbox's work to the user's tree, and the target branch's to the sandbox.
local ask = require("berth.ask")
local async = require("berth.async")
local messages = require("berth.messages")
local text = require("berth.text")

local M = {}

---@async
---@param alerts berth.Alert[]
local function confirm_alerts(alerts)
  if #alerts > 0 then
    local paths = vim.tbl_map(function(alert)
      return alert.path
    end, vim.list_slice(alerts, 1, 5))
    local more = #alerts > #paths and (" and %d more"):format(#alerts - #paths) or ""
    ask.confirm(
      ("Your machine may run %s%s without being asked."):format(table.concat(paths, ", "), more),
      "I have reviewed that; go on"
    )
  end
end

---@param project berth.Project
---@param by string
local function show_outcome(project, by)
  require("berth.host_files").reload(vim.uv.fs_realpath(project.dir) or project.dir, by)
  require("berth.list").refresh(project)
end

---@async
---@param project berth.Project
---@param work { id: string, name: string }
local function update(project, work)
  local result = project:perform("updating", "changes/update", { sandbox = work.id })
  require("berth.list").refresh(project)
  if #(result.conflicts or {}) == 0 then
    return messages.tell(("%s has the latest of %s"):format(work.name, result.from))
  end
  local message = ("%s has conflicts in %s; solve and commit them there"):format(
    work.name,
    table.concat(result.conflicts, ", ")
  )
  require("berth.notices").add(project, message, vim.log.levels.WARN, { "open", work.name, result.conflicts[1] })
end

---@async
---@param call berth.Call
function M.update(call)
  update(call.project, call:sandbox())
end

---@async
---@param call berth.Call
function M.merge(call)
  local project, work = call.project, call:sandbox()
  ---@type berth.ChangesResult
  local found = project:perform("comparing", "changes/list", { sandbox = work.id })
  local question = ("Merge %s (%s, %s) into %s?"):format(
    work.name,
    text.count(#found.commits, "commit"),
    text.count(#found.changes, "file"),
    work.target or "its target"
  )
  local params = ask.choose(question, {
    { "Merge", {} },
    { "Merge, and remove the sandbox", { remove = true } },
    { "Squash into one commit", { squash = true } },
    { "Squash, and remove the sandbox", { squash = true, remove = true } },
  })
  confirm_alerts(found.alerts or {})
  params.sandbox, params.into = work.id, not work.target and ask.input("Merge into the branch: ") or nil
  local ok, result = pcall(project.perform, project, "merging", "changes/merge", params)
  if not ok and result.kind == "uncommitted" then
    params[ask.choose(
      result.message,
      { { "Commit them first", "commit" }, { "Merge without them", "leaveUncommitted" } }
    )] =
      true
    ok, result = pcall(project.perform, project, "merging", "changes/merge", params)
  end
  if not ok and result.kind == "conflict" then
    ask.confirm(
      result.message .. ". Nothing has changed.",
      "Bring the target's commits into the sandbox, to solve it there"
    )
    return update(project, work)
  elseif not ok then
    error(result, 0)
  end
  show_outcome(project, "the merge")
  if result.removal then
    require("berth.actions.lifecycle").tell_of_removal(project, work.name, result.removal)
  end
  messages.tell(
    result.outcome == "upToDate" and result.into .. " has it all already"
      or ("%s is merged into %s"):format(work.name, result.into)
  )
end

---@async
---@param call berth.Call
function M.apply(call)
  local project, work, paths = call.project, call:sandbox(), call:paths()
  local alerts = vim.tbl_filter(function(alert)
    return #paths == 0
      or vim.iter(paths):any(function(path)
        return vim.startswith(alert.path .. "/", vim.fs.normalize(path) .. "/") or vim.fs.normalize(path) == "."
      end)
  end, project:perform("comparing", "changes/list", { sandbox = work.id }).alerts or {})
  -- One key must not change many of the user's files.
  if #paths == 0 and not call.args[1] and #alerts == 0 then
    ask.confirm(("Put all the work of %s in your tree, uncommitted?"):format(work.name), "Apply")
  end
  confirm_alerts(alerts)
  local applied = project:perform("applying", "changes/apply", { sandbox = work.id, paths = paths }).paths or {}
  if #applied == 0 then
    async.fail("there is nothing to apply")
  end
  show_outcome(project, work.name)
  messages.tell(("your tree has %s of %s, uncommitted"):format(text.count(#applied, "file"), work.name))
end

return M
