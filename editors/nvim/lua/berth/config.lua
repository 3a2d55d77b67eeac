---@class berth.Options
---@field binary? string
---@field connect? boolean
---@field list_window? string
---@field output_window? string
---@field keys? table<string, string|false>

local M = {}

local defaults = {
  -- The berth program: a name on the PATH, or a path.
  binary = "berth",
  -- Connect at setup, so that buffers reload for sandboxes that you run from a shell.
  connect = false,
  -- The commands that make a window for the list, and for a run's output or a terminal.
  list_window = "topleft 56vsplit",
  output_window = "botright 10split",
  -- The keys of the list, and of a run's output. Each names a subcommand; false takes a key away.
  keys = {
    ["<CR>"] = "open",
    c = "create",
    r = "run",
    C = "cancel",
    d = "diff",
    Q = "changes",
    m = "merge",
    a = "apply",
    U = "update",
    t = "shell",
    i = "agent",
    p = "port",
    s = "stop",
    S = "start",
    R = "recreate",
    x = "remove",
    u = "restore",
    ["g?"] = "help",
    q = "close",
  },
}

M.values = vim.deepcopy(defaults)

---@param options berth.Options
function M.set(options)
  for key, value in pairs(options) do
    if type(value) ~= type(defaults[key]) then
      local known = defaults[key] ~= nil
      error(
        known and ("berth: %s must be a %s"):format(key, type(defaults[key])) or "berth: there is no option " .. key,
        0
      )
    end
  end
  M.values = vim.tbl_deep_extend("force", vim.deepcopy(defaults), options)
end

return M
