-- Brings a sandbox's work to the user's tree, and the target branch's to the sandbox, and offers the remedies of errors.
local Call = require("berth.call")
local ask = require("berth.ask")
local async = require("berth.async")
local messages = require("berth.messages")
local text = require("berth.text")

local M = {}

---@async
---@param alerts berth.Alert[]
---@return boolean accepted false if there was nothing to accept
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
  return #alerts > 0
end

---@param project berth.Project
---@param by string
local function show_outcome(project, by)
  require("berth.host_files").reload(vim.uv.fs_realpath(project.dir) or project.dir, by)
  require("berth.list").refresh(project)
end

---@async
---@param project berth.Project
---@param work berth.Sandbox
---@param params table
local function update(project, work, params)
  local result = project:perform("updating", "changes/update", params)
  require("berth.list").refresh(project)
  if result.aborted then
    return messages.tell(("the %s in %s is aborted"):format(result.aborted, work.name))
  elseif #(result.conflicts or {}) == 0 then
    return messages.tell(("%s has the latest of %s"):format(work.name, result.from))
  end
  local message = ("%s has conflicts in %s; solve them there, and update again"):format(
    work.name,
    table.concat(result.conflicts, ", ")
  )
  require("berth.notices").add(project, message, vim.log.levels.WARN, { "open", work.name, result.conflicts[1] })
end

---@async
---@param call berth.Call
function M.update(call)
  local work = call:sandbox()
  update(call.project, work, { sandbox = work.id })
end

---Adds the user's answers to params, with the revision that they are about.
---@async
---@param project berth.Project
---@param work berth.Sandbox
---@param params table
---@return table
local function ask_to_merge(project, work, params)
  params.into = params.into or not work.target and ask.input("Merge into the branch: ") or nil
  -- A listing is always against the sandbox's own target, so a dry run stands in for it where the branch is another.
  ---@type berth.ChangesResult
  local found = params.into
      and project:perform(
        "comparing",
        "changes/merge",
        vim.tbl_extend("force", params, { dryRun = true, commit = true })
      )
    or project:perform("comparing", "changes/list", { sandbox = work.id })
  if found.problems then
    error(found.problems[1])
  end
  local question = ("Merge %s (%s, %s) into %s?"):format(
    work.name,
    text.count(#(found.commits or {}), "commit"),
    text.count(#(found.changes or {}), "file"),
    params.into or found.target or "its target"
  )
  local how = ask.choose(question, {
    { "Merge", {} },
    { "Merge, and remove the sandbox", { remove = true } },
    { "Squash into one commit", { squash = true } },
    { "Squash, and remove the sandbox", { squash = true, remove = true } },
  })
  params.ifRevision, params.acceptAlerts = found.revision, confirm_alerts(found.alerts or {})
  return vim.tbl_extend("force", params, how)
end

---@async
---@param project berth.Project
---@param work berth.Sandbox
---@param params table with ifRevision if the user has agreed to that revision already
local function merge(project, work, params)
  params = params.ifRevision and params or ask_to_merge(project, work, params)
  local result = project:perform("merging", "changes/merge", params)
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
function M.merge(call)
  local work = call:sandbox()
  merge(call.project, work, { sandbox = work.id })
end

---@async
---@param project berth.Project
---@param work berth.Sandbox
---@param params table with ifRevision if the user has agreed to that revision already
---@param question? string is asked unless there are alerts to ask about
local function apply(project, work, params, question)
  if not params.ifRevision then
    ---@type berth.ChangesResult
    local found = project:perform("comparing", "changes/list", { sandbox = work.id })
    local alerts = vim.tbl_filter(function(alert)
      return #params.paths == 0
        or vim.iter(params.paths):any(function(path)
          return vim.startswith(alert.path .. "/", vim.fs.normalize(path) .. "/") or vim.fs.normalize(path) == "."
        end)
    end, found.alerts or {})
    if question and #alerts == 0 then
      ask.confirm(question, "Apply")
    end
    params.ifRevision, params.acceptAlerts = found.revision, confirm_alerts(alerts)
  end
  local applied = project:perform("applying", "changes/apply", params).paths or {}
  if #applied == 0 then
    async.fail("there is nothing to apply")
  end
  show_outcome(project, work.name)
  messages.tell(("your tree has %s of %s, uncommitted"):format(text.count(#applied, "file"), work.name))
end

---@async
---@param call berth.Call
function M.apply(call)
  local work, paths = call:sandbox(), call:paths()
  -- One key must not change many of the user's files.
  local unnamed = #paths == 0 and not call.args[1]
  local question = unnamed and ("Put all the work of %s in your tree, uncommitted?"):format(work.name) or nil
  apply(call.project, work, { sandbox = work.id, paths = paths }, question)
end

---Adds to an action's title what the user would lose or risk by it.
---@param err berth.Error
---@param action berth.Action
---@return string
local function describe(err, action)
  if action.method == "changes/discard" then
    local commit = action.params.commit
    return action.title .. ": throws away " .. (commit and "the commit " .. commit:sub(1, 8) or "the work on them")
  elseif action.params.abort then
    return action.title .. ": throws away the edits made since it began"
  end
  return action.title .. (err.kind == "risky" and ": lands these risky files" or "")
end

local flows = { ["changes/merge"] = merge, ["changes/apply"] = apply, ["changes/update"] = update }

---Shows an error as a choice among its actions, and sends the chosen one. Cancel comes first, for those who press Enter.
---@async
---@param project berth.Project
---@param err berth.Error
function M.offer_remedies(project, err)
  local choices = { { "Cancel" } }
  for _, action in ipairs(err.actions) do
    table.insert(choices, { describe(err, action), action })
  end
  ---@type berth.Action
  local action = ask.choose(table.concat({ err.message, unpack(err.details or {}) }, "; "), choices)
    or async.fail("it was declined", "cancelled")
  local work = project:find(action.params.sandbox) or async.fail("that sandbox has been removed")
  if flows[action.method] then
    return flows[action.method](project, work, action.params)
  elseif action.method == "changes/list" then
    return require("berth.actions.review").changes(Call.new(project, { args = { work.id } }, {}))
  end
  local result = project:perform(action.title, action.method, action.params)
  require("berth.list").refresh(project)
  if (result.exitCode or 0) ~= 0 then
    async.fail(("%s failed in %s: %s"):format(action.title, work.name, result.stderr))
  end
  messages.tell(("done in %s: %s"):format(work.name, action.title))
end

return M
