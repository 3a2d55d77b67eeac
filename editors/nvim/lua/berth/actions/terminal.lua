-- berth's own commands do the terminal's work, since they carry raw streams.
local Connection = require("berth.connection")

local M = {}

---@param project berth.Project
---@param split string
---@param args string[]
local function open(project, split, args)
  local command, buf = vim.list_extend({ Connection.binary() }, args), vim.api.nvim_create_buf(true, false)
  vim.b[buf].berth_project = project.dir
  require("berth.windows").show(buf, split)
  if vim.fn.has("nvim-0.11") == 1 then
    vim.fn.jobstart(command, { term = true, cwd = project.dir })
  else
    vim.fn.termopen(command, { cwd = project.dir }) ---@diagnostic disable-line: deprecated
  end
  vim.cmd.startinsert()
end

---@async
---@param call berth.Call
function M.shell(call)
  open(call.project, require("berth.config").values.output_window, { "shell", call:sandbox().id })
end

---@async
---@param call berth.Call
function M.agent(call)
  local sandbox = call:sandbox()
  open(
    call.project,
    "tab split",
    { "agent", sandbox.id, "--agent=" .. (call.args[2] or require("berth.actions.runs").choose_agent(call.project)) }
  )
end

return M
