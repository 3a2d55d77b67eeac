-- Questions to the user, through vim.ui. Backing out of one cancels the action.
local async = require("berth.async")
local text = require("berth.text")

local M = {}

---@async
---@generic T
---@param prompt string
---@param items T[]
---@param describe? fun(item: T): string
---@return T
function M.select(prompt, items, describe)
  local chosen = async.await(function(done)
    vim.ui.select(items, {
      prompt = text.line(prompt),
      kind = "berth",
      format_item = function(item)
        return text.line(describe and describe(item) or item)
      end,
    }, vim.schedule_wrap(done))
  end)
  return chosen or async.fail("nothing was chosen", "cancelled")
end

---@async
---@param prompt string
---@param choices { [1]: string, [2]: any }[] each a label and its value
---@return any
function M.choose(prompt, choices)
  return M.select(prompt, choices, function(choice)
    return choice[1]
  end)[2]
end

---The safe answer comes first, for those who press Enter.
---@async
---@param prompt string
---@param yes string
function M.confirm(prompt, yes)
  if M.select(prompt, { "Cancel", yes }) ~= yes then
    async.fail("it was declined", "cancelled")
  end
end

---@async
---@param prompt string
---@param options? { default?: string, completion?: string }
---@return string
function M.input(prompt, options)
  local answer = async.await(function(done)
    vim.ui.input(vim.tbl_extend("force", options or {}, { prompt = prompt }), vim.schedule_wrap(done))
  end)
  return answer and vim.trim(answer) or async.fail("nothing was typed", "cancelled")
end

return M
