-- Reloads ordinary buffers whose files a shared or worktree sandbox has changed, or a merge.
local conflict = require("berth.conflict")

local M = {}

---The host names directories without links. A deleted file has no real path, but its directory may.
---@param name string
---@return string
local function real_path(name)
  local dir = vim.fs.dirname(name)
  return vim.uv.fs_realpath(name) or (vim.uv.fs_realpath(dir) or dir) .. "/" .. vim.fs.basename(name)
end

---@param dir string
---@return table<integer, string> paths from dir, by buffer
function M.under(dir)
  local found = {}
  for _, buf in ipairs(vim.api.nvim_list_bufs()) do
    local name = vim.api.nvim_buf_get_name(buf)
    if vim.api.nvim_buf_is_loaded(buf) and vim.bo[buf].buftype == "" and name:sub(1, 1) == "/" then
      local path = real_path(name)
      found[buf] = vim.startswith(path, dir .. "/") and path:sub(#dir + 2) or nil
    end
  end
  return found
end

---Neovim decides whether the file differs from what was read, and its question is answered here.
---@param buf integer
---@param by string
local function check(buf, by)
  -- The command-line window forbids a reload.
  if vim.fn.getcmdwintype() ~= "" then
    vim.api.nvim_create_autocmd("CmdwinLeave", {
      once = true,
      callback = vim.schedule_wrap(function()
        return vim.api.nvim_buf_is_loaded(buf) and check(buf, by)
      end),
    })
    return
  end
  local found = vim.uv.fs_stat(vim.api.nvim_buf_get_name(buf))
  -- Neovim would wait for ever on a named pipe.
  if found and found.type ~= "file" then
    return conflict.flag(buf, "deleted", by)
  end
  -- For a file that was new when it was opened, Neovim would ask with no way to answer.
  if vim.b[buf].berth_new and found then
    if vim.bo[buf].modified then
      return conflict.flag(buf, "changed", by)
    end
    return vim.api.nvim_buf_call(buf, vim.cmd.edit)
  end
  local reason
  local answer = vim.api.nvim_create_autocmd("FileChangedShell", {
    buffer = buf,
    callback = function()
      reason = vim.v.fcs_reason
      vim.v.fcs_choice = reason ~= "deleted" and not vim.bo[buf].modified and "reload" or ""
    end,
  })
  local ok, err = pcall(vim.cmd.checktime, { range = { buf }, mods = { silent = true } })
  vim.api.nvim_del_autocmd(answer)
  if not ok then
    require("berth.messages").tell(tostring(err), vim.log.levels.WARN)
  elseif reason == "deleted" or reason == "conflict" then
    conflict.flag(buf, reason == "deleted" and "deleted" or "changed", by)
  end
end

---@param dir string
---@param by string
---@param paths? table<string, boolean> by default all
function M.reload(dir, by, paths)
  for buf, path in pairs(M.under(dir)) do
    if not paths or paths[path] then
      check(buf, by)
    end
  end
end

---@param sandbox berth.Sandbox
---@param event berth.WatchEvent
function M.follow(sandbox, event)
  if sandbox.hostPath then
    local paths = {}
    for _, change in ipairs(event.changes) do
      paths[change.path] = true
    end
    M.reload(sandbox.hostPath, sandbox.name, not event.resync and paths or nil)
  end
end

---@param buf integer
local function note_if_new(buf)
  local name = vim.api.nvim_buf_get_name(buf)
  vim.b[buf].berth_new = name:sub(1, 1) == "/" and not vim.uv.fs_stat(name) or nil
end

vim.tbl_map(note_if_new, vim.api.nvim_list_bufs())
vim.api.nvim_create_autocmd({ "BufNewFile", "BufReadPost", "BufWritePost" }, {
  group = vim.api.nvim_create_augroup("berth.host_files", {}),
  callback = function(event)
    note_if_new(event.buf)
  end,
})

return M
