-- Turns a file's bytes into a buffer's lines and back, losing none.
local M = {}

---Changes only the lines that differ, so that the cursor, marks and folds stay where they are.
---@param buf integer
---@param lines string[]
function M.set_lines(buf, lines)
  local old, modifiable = vim.api.nvim_buf_get_lines(buf, 0, -1, true), vim.bo[buf].modifiable
  local most, head, tail = math.min(#old, #lines), 0, 0
  while head < most and old[head + 1] == lines[head + 1] do
    head = head + 1
  end
  while head + tail < most and old[#old - tail] == lines[#lines - tail] do
    tail = tail + 1
  end
  if head ~= #old or head ~= #lines then
    vim.bo[buf].modifiable = true
    vim.api.nvim_buf_set_lines(buf, head, #old - tail, true, vim.list_slice(lines, head + 1, #lines - tail))
    vim.bo[buf].modifiable = modifiable
  end
end

---@param buf integer
---@param bytes string
function M.set(buf, bytes)
  local dos = bytes:find("\r\n", 1, true) ~= nil and not ("x" .. bytes):find("[^\r]\n")
  local lines = vim.split(bytes, dos and "\r\n" or "\n", { plain = true })
  local ended = lines[#lines] == ""
  if ended and #lines > 1 then
    table.remove(lines)
  end
  M.set_lines(buf, lines)
  local options, modifiable = vim.bo[buf], vim.bo[buf].modifiable
  options.modifiable = true
  options.fileformat, options.endofline = dos and "dos" or "unix", ended
  options.modifiable = modifiable
  vim.b[buf].berth_one_blank_line = #lines == 1 and lines[1] == "" and bytes ~= ""
  options.modified = false
end

---@param buf integer
---@return string
function M.get(buf)
  local ending = vim.bo[buf].fileformat == "dos" and "\r\n" or "\n"
  local text = table.concat(vim.api.nvim_buf_get_lines(buf, 0, -1, true), ending)
  if text == "" and not vim.b[buf].berth_one_blank_line then
    return ""
  end
  return text .. (vim.bo[buf].endofline and ending or "")
end

return M
