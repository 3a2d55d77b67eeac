-- The plugin's parts hear of a project's news as users do: each event is also a User autocommand.
local M = {}

---@type table<string, fun(project: berth.Project, data: any)[]>
local listeners = vim.defaulttable(function()
  return {}
end)

---@param names string[]
---@param listener fun(project: berth.Project, data: any)
function M.on(names, listener)
  for _, name in ipairs(names) do
    table.insert(listeners[name], listener)
  end
end

---@param name string
---@param project berth.Project
---@param data table
function M.emit(name, project, data)
  for _, listener in ipairs(listeners[name]) do
    listener(project, data)
  end
  M.announce(name, vim.tbl_extend("keep", data, { project = project.path }))
end

---A fault in a user's autocommand is shown, and stops nothing here.
---@param name string
---@param data table
function M.announce(name, data)
  local ok, err =
    pcall(vim.api.nvim_exec_autocmds, "User", { pattern = "Berth" .. name, modeline = false, data = data })
  if not ok then
    require("berth.messages").error({ kind = "failed", message = tostring(err) })
  end
end

return M
