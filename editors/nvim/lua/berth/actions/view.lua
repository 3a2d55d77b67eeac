local ask = require("berth.ask")
local files = require("berth.files")
local windows = require("berth.windows")

local M = {}

---What a command in a buffer is about.
---@param project berth.Project
---@param buf integer
---@return berth.Target
function M.target_of(project, buf)
  local file = files.of(buf)
  if file then
    return { ref = file.name, path = not file.entries and file.path or nil }
  end
  for _, sandbox in pairs(project.sandboxes) do
    local path = sandbox.checkout == "worktree" and require("berth.host_files").under(assert(sandbox.hostPath))[buf]
    if path then
      return { sandbox = sandbox, path = path }
    end
  end
  return windows.target(buf)
end

---@async
---@param call berth.Call
function M.list(call)
  require("berth.list").open(call.project)
end

---@async
---@param call berth.Call
function M.open(call)
  local target, invoke = call.target, require("berth.commands").invoke
  if target.command then
    require("berth.notices").dismiss(call.project, function(command)
      return command == target.command
    end)
    return invoke(target.command[1], { args = vim.list_slice(target.command, 2) }, {})
  elseif target.run or target.port then
    return invoke(target.run and "log" or "port", { args = {} }, target)
  end
  windows.edit(files.buffer(call.project, call:sandbox().name, call:paths()[1] or ""))
end

---@async
---@param call berth.Call
function M.help(call)
  local commands = require("berth.commands")
  local name = ask.select("berth", vim.fn.sort(vim.tbl_keys(commands.all)), function(item)
    local key = windows.key_for(item)
    return ("%-10s %-5s %s"):format(item, key:sub(1, 2) == ":B" and "" or key, commands.all[item][2])
  end)
  commands.invoke(name, { args = {} }, call.target)
end

function M.close()
  if not pcall(vim.cmd.close) then
    vim.cmd.enew()
  end
end

return M
