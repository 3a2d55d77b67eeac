-- The live list of a project's sandboxes.
local async = require("berth.async")
local content = require("berth.content")
local events = require("berth.events")
local text = require("berth.text")
local windows = require("berth.windows")

local M = {}

---@class berth.List
---@field buf integer
---@field lines berth.Line[]
---@field work table<string, berth.ChangesResult> by the sandbox's id
---@field recount table<string, fun()> likewise
---@field draw fun()

---@type table<berth.Project, berth.List>
local lists = {}
local namespace = vim.api.nvim_create_namespace("berth.list")

-- Each look at the changes runs git in the sandbox.
local DRAW_MS, RECOUNT_MS = 20, 200

---@param project berth.Project
---@return boolean
function M.is_open(project)
  return lists[project] ~= nil and vim.api.nvim_buf_is_loaded(lists[project].buf)
end

---@param target berth.Target
---@return string?
local function identity(target)
  if target.command then
    return table.concat(target.command, "\0")
  end
  return target.sandbox
    and table.concat(
      { target.sandbox.id, target.path or "", target.run and target.run.id or "", target.port or "" },
      " "
    )
end

---A key must not hit another sandbox or notice because the lines have moved under the cursor.
---@param window integer
---@param old berth.Target
---@param lines berth.Line[]
local function keep_cursor(window, old, lines)
  local row, column = unpack(vim.api.nvim_win_get_cursor(window))
  local wanted = identity(old)
  if not wanted or lines[row] and identity(lines[row].target) == wanted then
    return
  end
  for _, sought in ipairs({ wanted, identity({ sandbox = old.sandbox }) }) do
    for i, line in ipairs(lines) do
      if identity(line.target) == sought then
        return vim.api.nvim_win_set_cursor(window, { i, column })
      end
    end
  end
  vim.api.nvim_win_set_cursor(window, { 1, 0 })
end

---@param project berth.Project
---@param list berth.List
local function draw(project, list)
  local cursors, plain, marks = {}, {}, {}
  for _, window in ipairs(vim.fn.win_findbuf(list.buf)) do
    cursors[window] = list.lines[vim.api.nvim_win_get_cursor(window)[1]]
  end
  list.lines = require("berth.list_lines").render(project, list.work)
  for row, line in ipairs(list.lines) do
    plain[row] = ""
    for _, chunk in ipairs(line.chunks) do
      local start = #plain[row]
      plain[row] = plain[row] .. text.line(chunk[1])
      table.insert(marks, { row - 1, start, { end_col = #plain[row], hl_group = chunk[2] } })
    end
  end
  content.set_lines(list.buf, plain)
  vim.api.nvim_buf_clear_namespace(list.buf, namespace, 0, -1)
  for _, mark in ipairs(marks) do
    vim.api.nvim_buf_set_extmark(list.buf, namespace, unpack(mark))
  end
  for window, line in pairs(cursors) do
    keep_cursor(window, line.target, list.lines)
  end
end

---@param project berth.Project
---@param id string
local function recount(project, id)
  local list, sandbox = lists[project], project.sandboxes[id]
  if not M.is_open(project) or not sandbox or sandbox.state ~= "running" then
    return
  end
  list.recount[id] = list.recount[id]
    or async.coalesce(RECOUNT_MS, function()
      list.work[id] = project:request("changes/list", { sandbox = id, passive = true })
      list.draw()
    end)
  list.recount[id]()
end

---Looks at every sandbox's changes again, as after their base has moved.
---@param project berth.Project
function M.refresh(project)
  for id in pairs(project.sandboxes) do
    recount(project, id)
  end
end

---@async
---@param project berth.Project
function M.open(project)
  local buf, new = windows.scratch(project, "berth-list://" .. project.dir, "berth")
  if new then
    local list = { buf = buf, lines = {}, work = {}, recount = {} }
    list.draw = async.coalesce(DRAW_MS, function()
      if vim.api.nvim_buf_is_loaded(buf) then
        draw(project, list)
      end
    end)
    lists[project], vim.bo[buf].bufhidden = list, "wipe"
    windows.map_keys(buf, function()
      return list.lines[vim.fn.line(".")].target
    end)
  end
  windows.show(buf, require("berth.config").values.list_window)
  local options = vim.wo[0][0]
  options.cursorline, options.winfixwidth, options.wrap, options.linebreak, options.breakindent =
    true, true, true, true, true
  draw(project, lists[project])
  require("berth.follow").revise()
  M.refresh(project)
  project:reload()
end

events.on({ "Update", "Connect", "Disconnect", "Sandbox", "Run" }, function(project)
  if M.is_open(project) then
    lists[project].draw()
  end
end)
events.on({ "Edit" }, function(project, event)
  recount(project, event.sandbox)
end)
events.on({ "Sandbox" }, function(project, change)
  recount(project, change.sandbox.id)
end)
events.on({ "RunEnd" }, function(project, news)
  recount(project, news.run.sandboxId)
end)

return M
