-- Subscribes to the edits of the sandboxes that the user is looking at, and passes them to the buffers.
local Project = require("berth.project")
local async = require("berth.async")
local events = require("berth.events")
local files = require("berth.files")
local host_files = require("berth.host_files")

local M = {}

---@type table<berth.Project, table<string, boolean>> the ids that each is subscribed to
local subscribed = vim.defaulttable(function()
  return {}
end)

---@param project berth.Project
---@param sandbox berth.Sandbox
---@return boolean
local function is_wanted(project, sandbox)
  local list = package.loaded["berth.list"]
  return list and list.is_open(project)
    or vim.iter(project:runs_of(sandbox)):any(Project.is_active)
    or files.has_any(sandbox)
    or sandbox.hostPath ~= nil and next(host_files.under(sandbox.hostPath)) ~= nil
end

---@param project berth.Project
---@param event berth.WatchEvent
local function pass_on(project, event)
  local sandbox = project.sandboxes[event.sandbox]
  if sandbox then
    files.follow(sandbox, event)
    host_files.follow(sandbox, event)
  end
end

---@param project berth.Project
---@param sandbox berth.Sandbox
local function reconcile(project, sandbox)
  local ids, wanted = subscribed[project], is_wanted(project, sandbox)
  if wanted and not ids[sandbox.id] and sandbox.state == "running" then
    ids[sandbox.id] = true
    async.run(function()
      project:request("watch/subscribe", { sandbox = sandbox.id, passive = true })
      -- What changed before the watch was live is not told of.
      events.emit("Edit", project, { sandbox = sandbox.id, resync = true, changes = {} })
    end, function()
      ids[sandbox.id] = nil
    end)
  elseif not wanted and ids[sandbox.id] then
    ids[sandbox.id] = nil
    async.quietly(function()
      project:request("watch/unsubscribe", { sandbox = sandbox.id })
    end)
  end
end

M.revise = async.coalesce(0, function()
  for _, project in ipairs(Project.all()) do
    for _, sandbox in pairs(project.online and project.sandboxes or {}) do
      reconcile(project, sandbox)
    end
  end
end)

events.on({ "Edit" }, pass_on)
events.on({ "Connect", "Sandbox", "Run" }, M.revise)
events.on({ "Disconnect" }, function(project)
  subscribed[project] = {}
end)
events.on({ "Sandbox" }, function(project, change)
  if change.sandbox.state == "removed" then
    subscribed[project][change.sandbox.id] = nil
  end
end)
vim.api.nvim_create_autocmd({ "BufReadPost", "BufNewFile", "BufUnload", "BufFilePost" }, {
  group = vim.api.nvim_create_augroup("berth.follow", {}),
  callback = function()
    M.revise()
  end,
})

return M
