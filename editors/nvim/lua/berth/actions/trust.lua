local ask = require("berth.ask")
local messages = require("berth.messages")
local text = require("berth.text")
local windows = require("berth.windows")

local M = {}

---@param trust berth.Trust
---@return string[]
local function describe(trust)
  local lines = { "The project's config asks for more than a sandbox gets by default.", "" }
  for _, setting in ipairs(trust.asks) do
    local place = vim.fn.fnamemodify(setting.source, ":.") .. (setting.line and ":" .. setting.line or "")
    local value = vim.json.encode(setting.value):gsub("\\/", "/")
    table.insert(lines, ("%s: %s%s = %s"):format(place, setting.dropped and "no longer " or "", setting.key, value))
    table.insert(lines, "    " .. (setting.needsTrust or ""))
    for _, file in ipairs(setting.files or {}) do
      table.insert(lines, "    " .. file.path .. ":")
      for line in vim.gsplit(file.text, "\n", { plain = true, trimempty = true }) do
        table.insert(lines, "    | " .. line)
      end
    end
  end
  return vim.tbl_map(text.line, lines)
end

---Returns once the config is trusted, and cancels the action otherwise.
---@async
---@param project berth.Project
---@param directory? string
function M.ask(project, directory)
  ---@type berth.Trust
  local trust = project:request("trust/get", { directory = directory })
  if trust.trusted then
    return messages.tell("the project's config needs no more trust")
  end
  local buf, lines = windows.scratch(project, "berth-trust://" .. trust.directory, "berth-trust"), describe(trust)
  require("berth.content").set_lines(buf, lines)
  windows.show(buf, ("topleft %dsplit"):format(math.min(#lines + 1, math.floor(vim.o.lines * 2 / 3))))
  vim.cmd.redraw()
  -- If the answer is no, the window stays for a longer read.
  ask.confirm(("Trust all %s of this config?"):format(text.count(#trust.asks, "setting")), "Trust it until it changes")
  if vim.api.nvim_buf_is_valid(buf) then
    vim.api.nvim_buf_delete(buf, { force = true })
  end
  project:request("trust/grant", { directory = trust.directory, digest = trust.digest })
end

---@async
---@param call berth.Call
function M.trust(call)
  M.ask(call.project)
end

return M
