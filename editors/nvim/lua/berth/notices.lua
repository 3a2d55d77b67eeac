-- Tells the user of what needs their attention, with the command that answers it. The list keeps the latest.
local events = require("berth.events")
local messages = require("berth.messages")
local text = require("berth.text")

local M = {}

---@class berth.Notice
---@field text string
---@field level integer
---@field command? string[] a subcommand and its arguments

local MOST_KEPT = 8
-- A sandbox can cause any number, and each redraws the screen.
local MOST_PER_SECOND = 5
local second, told = 0, 0

---@type table<berth.Project, berth.Notice[]> newest first
M.of = vim.defaulttable(function()
  return {}
end)

---@param project berth.Project
---@param message string
---@param level integer
---@param command? string[]
function M.add(project, message, level, command)
  local kept = vim.tbl_filter(function(old)
    return old.text ~= message
  end, M.of[project])
  M.of[project] = vim.list_extend({ { text = message, level = level, command = command } }, kept, 1, MOST_KEPT - 1)
  told, second = os.time() == second and told + 1 or 1, os.time()
  if told <= MOST_PER_SECOND then
    local words = vim.tbl_map(function(word)
      return vim.fn.escape(word, " \\")
    end, command or {})
    messages.tell(message .. (command and " (:Berth " .. table.concat(words, " ") .. ")" or ""), level)
  end
  events.emit("Update", project, {})
end

---@param project berth.Project
---@param is_over fun(command: string[]): boolean
function M.dismiss(project, is_over)
  M.of[project] = vim.tbl_filter(function(notice)
    return not (notice.command and is_over(notice.command))
  end, M.of[project])
  events.emit("Update", project, {})
end

local levels = vim.log.levels

-- What was said of a sandbox ends with it, and the way to restore it once it is back.
events.on({ "Sandbox" }, function(project, change)
  M.dismiss(project, function(command)
    return command[2] == change.sandbox.name and (command[1] == "restore") ~= (change.sandbox.state == "removed")
  end)
end)

---@param alert berth.Alert
events.on({ "Alert" }, function(project, alert)
  M.add(
    project,
    ("%s changed %s: %s"):format(alert.sandbox, alert.path, alert.reason),
    levels.WARN,
    { "diff", alert.sandbox, alert.path }
  )
end)

---@param overlap berth.Overlap
events.on({ "Overlap" }, function(project, overlap)
  local places = table.concat(overlap.sandboxes, " and ") .. (overlap.userTree and " and your own tree" or "")
  M.add(
    project,
    ("%s is changed in %s"):format(overlap.path, places),
    levels.WARN,
    { "diff", overlap.sandboxes[1], overlap.path }
  )
end)

events.on({ "Refusal" }, function(project, refusal)
  local message = ("%s was kept from %s:%d"):format(refusal.sandbox, refusal.host, refusal.port)
  M.add(
    project,
    refusal.rule and message or message .. ": " .. refusal.reason,
    levels.WARN,
    refusal.rule and { "allow", refusal.sandbox, refusal.rule }
  )
end)

events.on({ "Listen" }, function(project, news)
  M.add(
    project,
    ("%s listens on port %d"):format(news.sandbox, news.port),
    levels.INFO,
    { "port", news.sandbox, tostring(news.port) }
  )
end)

events.on({ "Message" }, function(project, news)
  M.add(project, news.message, levels.WARN)
end)

-- The list says "offline" for as long as that is true.
events.on({ "Disconnect" }, function()
  messages.tell("the host has ended; connecting again", levels.WARN)
end)

---@param news { run: berth.Run }
events.on({ "RunEnd" }, function(project, news)
  local run = news.run
  if run.status == "succeeded" then
    local message = ("%s finished in %s with %s"):format(run.agent, run.sandbox, text.count(#run.commits, "commit"))
    M.add(project, message, levels.INFO, run.removed and { "log", run.id } or { "diff", run.sandbox })
  elseif run.status == "needsInput" then
    M.add(project, ("%s in %s asks: %s"):format(run.agent, run.sandbox, run.question), levels.WARN, { "log", run.id })
  else
    M.add(
      project,
      ("%s in %s: %s"):format(run.agent, run.sandbox, run.error or run.status),
      levels.WARN,
      { "log", run.id }
    )
  end
end)

return M
