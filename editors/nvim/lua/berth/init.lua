local M = {}

---Changes the defaults. The plugin works without this.
---@param options? berth.Options
function M.setup(options)
  local config = require("berth.config")
  config.set(options or {})
  if config.values.connect then
    require("berth.async").run(require("berth.project").current)
  end
end

---Text for a status line. It is empty until the plugin has connected, and never starts it.
---@return string
function M.statusline()
  return package.loaded["berth.project"] and require("berth.statusline").text() or ""
end

return M
