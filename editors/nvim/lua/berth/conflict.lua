-- Marks a buffer that is left as it is although its file has changed.
local events = require("berth.events")
local messages = require("berth.messages")

local M = {}

local namespace = vim.api.nvim_create_namespace("berth.conflict")

---@param buf integer
function M.clear(buf)
  if vim.b[buf].berth_conflict then
    vim.b[buf].berth_conflict = nil
    vim.api.nvim_buf_clear_namespace(buf, namespace, 0, -1)
  end
end

---@param buf integer
---@param what "changed"|"deleted"
---@param by string
function M.flag(buf, what, by)
  if vim.b[buf].berth_conflict == what then
    return
  end
  M.clear(buf)
  vim.b[buf].berth_conflict = what
  local advice = what == "changed" and ":e! takes that version, :w! keeps yours" or ":w! brings it back"
  local window = vim.fn.win_findbuf(buf)[1]
  vim.api.nvim_buf_set_extmark(buf, namespace, window and vim.api.nvim_win_get_cursor(window)[1] - 1 or 0, 0, {
    virt_text = { { (" %s by %s: %s"):format(what, by, advice), "WarningMsg" } },
  })
  vim.api.nvim_create_autocmd({ "BufReadPost", "BufWritePost" }, {
    group = vim.api.nvim_create_augroup("berth.conflict." .. buf, {}),
    buffer = buf,
    once = true,
    callback = function()
      M.clear(buf)
    end,
  })
  local name = vim.fs.basename(vim.api.nvim_buf_get_name(buf))
  messages.tell(("%s was %s by %s; your buffer is kept. %s"):format(name, what, by, advice), vim.log.levels.WARN)
  events.announce("Conflict", { buf = buf, kind = what })
end

return M
