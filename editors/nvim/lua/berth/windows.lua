-- The plugin's own buffers, and where things open.
local M = {}

---@type table<integer, fun(): berth.Target> by buffer
local targets = {}

---@param project berth.Project
---@param name string
---@param filetype string
---@return integer buf
---@return boolean new
function M.scratch(project, name, filetype)
  local buf = vim.fn.bufadd(name)
  -- A session leaves an ordinary, empty buffer of that name.
  if vim.api.nvim_buf_is_loaded(buf) and vim.b[buf].berth_project then
    return buf, false
  end
  local options = vim.bo[buf]
  options.buftype, options.swapfile, options.modeline, options.undolevels, options.bufhidden =
    "nofile", false, false, -1, "hide"
  vim.fn.bufload(buf)
  vim.b[buf].berth_project, options.modifiable, options.filetype = project.dir, false, filetype
  return buf, true
end

---Goes to a window that shows buf, which split makes if this tab has none.
---@param buf integer
---@param split string
function M.show(buf, split)
  local window = vim.fn.bufwinid(buf)
  if window == -1 then
    vim.cmd(split)
    vim.api.nvim_win_set_buf(0, buf)
    local options = vim.wo[0][0]
    options.number, options.relativenumber, options.signcolumn, options.list, options.spell =
      false, false, "no", false, false
  else
    vim.api.nvim_set_current_win(window)
  end
end

---Shows buf in a window that is for editing, and not in the list or a run's output.
---@param buf integer
function M.edit(buf)
  local candidates = vim.list_extend(
    { vim.api.nvim_get_current_win(), vim.fn.win_getid(vim.fn.winnr("#")) },
    vim.api.nvim_tabpage_list_wins(0)
  )
  local window = vim.iter(candidates):find(function(candidate)
    local shown = candidate ~= 0 and vim.bo[vim.api.nvim_win_get_buf(candidate)]
    return shown
      and vim.fn.win_gettype(candidate) == ""
      and (shown.buftype == "" or shown.buftype == "acwrite" or shown.filetype == "diff")
  end)
  if window then
    vim.api.nvim_set_current_win(window)
  else
    vim.cmd("botright vsplit")
  end
  vim.bo[buf].buflisted = vim.bo[buf].buftype ~= "nofile"
  vim.api.nvim_win_set_buf(0, buf)
end

---Says what a command in a buffer is about.
---@param buf integer
---@param target fun(): berth.Target
function M.set_target(buf, target)
  targets[buf] = target
end

---@param buf integer
---@return berth.Target
function M.target(buf)
  return vim.api.nvim_get_current_buf() == buf and targets[buf] and targets[buf]() or {}
end

---Gives a buffer a target, and the keys that act on it.
---@param buf integer
---@param target fun(): berth.Target
function M.map_keys(buf, target)
  M.set_target(buf, target)
  for key, name in pairs(require("berth.config").values.keys) do
    if name then
      vim.keymap.set("n", key, function()
        require("berth.commands").invoke(name, { args = {} }, target())
      end, { buffer = buf, nowait = true, desc = "berth: " .. name })
    end
  end
end

---@param name string a subcommand
---@return string its key, or else the command
function M.key_for(name)
  for key, bound in vim.spairs(require("berth.config").values.keys) do
    if bound == name then
      return key
    end
  end
  return ":Berth " .. name
end

return M
