local text = require("berth.text")

local M = {}

---Neovim's own vim.notify waits for Enter after a long message, or after two in a row.
---@return boolean
local function waits_for_enter()
  return debug.getinfo(vim.notify, "S").source:find("^@vim/") ~= nil and #vim.api.nvim_list_uis() > 0
end

---Shows one line, without ever taking the keyboard.
---@param message string
---@param level? integer
function M.tell(message, level)
  local line = "berth: " .. text.line(message)
  if waits_for_enter() then
    -- It would be written over a question, or over the command that is being typed.
    if vim.api.nvim_get_mode().mode:find("^[cr]") then
      vim.defer_fn(function()
        M.tell(message, level)
      end, 200)
      return
    end
    local room = vim.v.echospace
    if vim.fn.strdisplaywidth(line) > room then
      repeat
        line = vim.fn.strcharpart(line, 0, math.min(vim.fn.strchars(line) - 1, room - 1))
      until vim.fn.strdisplaywidth(line) < room or line == ""
      line = line .. "…"
    end
    vim.cmd.redraw()
  end
  vim.notify(line, level or vim.log.levels.INFO, { title = "berth" })
end

---Shows in full why something that the user asked for has failed.
---@param err berth.Error
function M.error(err)
  if err.kind == "cancelled" then
    return
  end
  local lines = text.lines("berth: " .. err.message)
  for _, detail in ipairs(err.details or {}) do
    table.insert(lines, "  | " .. text.line(detail))
  end
  -- Where an error has actions, its hint says the same in terms of the command line.
  if err.hint and err.hint ~= "" and not err.actions then
    vim.list_extend(lines, text.lines(err.hint))
  end
  -- Inside a command or an autocommand, an error message would end that with a trace.
  vim.schedule(function()
    vim.notify(table.concat(lines, "\n"), vim.log.levels.ERROR, { title = "berth" })
  end)
end

return M
