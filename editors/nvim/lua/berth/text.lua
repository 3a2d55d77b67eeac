-- A sandbox chooses file names, output and the text of errors. These make any of it safe to show.
local M = {}

---@param text string
---@return string
function M.line(text)
  return (
    text:gsub("%c", function(control)
      return control == "\t" and "  " or "^" .. string.char(bit.bxor(control:byte(), 64))
    end)
  )
end

---Drops colours and the like, and spells out other control characters.
---@param text string
---@return string[]
function M.lines(text)
  local plain = text:gsub("\27%[[0-?]*[ -/]*[@-~]", ""):gsub("\r+\n", "\n")
  return vim.tbl_map(M.line, vim.split(plain, "\n", { plain = true }))
end

---Cuts between characters, never inside one.
---@param text string
---@param characters integer
---@return string
function M.first(text, characters)
  local beyond = vim.str_utf_pos(text:sub(1, 4 * characters + 1))[characters + 1]
  return beyond and text:sub(1, beyond - 1) or text
end

---@param count integer
---@param noun string
---@return string
function M.count(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or noun:find("x$") and "es" or "s")
end

---@param run berth.Run
---@return string
function M.status(run)
  return run.status == "needsInput" and "needs input" or run.status
end

---@param change berth.FileChange
---@return string
function M.counts(change)
  return change.uncounted and "not counted"
    or change.binary and "binary"
    or ("+%d -%d"):format(change.added, change.removed)
end

return M
